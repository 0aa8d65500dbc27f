# A fit on a cluster that lives as long as the fit. It needs the Dask Kubernetes operator.
# Build the Dockerfile beside this file, name your image and bucket below, then:
#   kubectl create secret generic mvca-dask-s3 \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   openssl req -x509 -newkey rsa:3072 -nodes -days 365 -subj /CN=mvca-dask -keyout - | kubectl create secret generic mvca-dask-tls --from-file=tls.pem=/dev/stdin
#   kubectl apply -f daskjob.yaml
# Whoever connects to a scheduler can run code on its workers, so only holders of that key may.
# The operator holds none: add no DaskAutoscaler or idleTimeout, and do not lower `replicas` mid-fit.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: mvca-dask
spec:
  job:
    spec:
      # The operator restarts a runner that fails, and the fit resumes from its checkpoint.
      containers:
        - name: job
          image: &image mvca-dask:local
          args:
            - mvca-dask
            - nmf
            - s3://my-bucket/counts.zarr
            - --n-components=8
            - --seed=0
            - --output=s3://my-bucket/model.zarr
            - --checkpoint=s3://my-bucket/checkpoint
            - --scheduler=$(DASK_SCHEDULER_ADDRESS)
          env: &tls
            # In place of the tcp:// address that the operator would set.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://mvca-dask-scheduler:8786"}
            - {name: DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION, value: "True"}
            # The one file holds both the certificate and its key.
            - {name: DASK_DISTRIBUTED__COMM__TLS__CA_FILE, value: /tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT, value: /tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT, value: /tls/tls.pem}
            - {name: DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT, value: /tls/tls.pem}
          envFrom: &keys
            - secretRef:
                name: mvca-dask-s3
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - &tls-mount {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - &tls-volume {name: tls, secret: {secretName: mvca-dask-tls}}
  cluster:
    spec:
      worker:
        replicas: 4
        spec:
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=4
                - --memory-limit=8GiB
                - --local-directory=/scratch
              env: *tls
              envFrom: *keys
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts:
                - {name: scratch, mountPath: /scratch}
                - *tls-mount
          volumes:
            - {name: scratch, emptyDir: {}}
            - *tls-volume
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler]
              env: *tls
              # The operator finds the ports by these names.
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              resources:
                requests: {cpu: "1", memory: 2Gi}
                limits: {memory: 2Gi}
              volumeMounts: [*tls-mount]
          volumes: [*tls-volume]
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: mvca-dask
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
