# Worker processes on this machine, which listen on loopback and admit only holders of the run's key.
#   mvca-dask mvca counts.zarr -k 3 -o model.zarr --cluster cluster_configs/local.yaml
kind: local
workers: 2
# threads: 4        # of each worker; by default they share the cores
# memory: 8GB       # each worker's limit; by default they share the machine's
# scratch: /scratch # fast local disk
