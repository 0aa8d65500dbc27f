"""The libraries with scikit-learn's interface that this machine can run."""

import platform

import sklearn.cluster
import sklearn.decomposition

CLUSTERS = {"scikit-learn": sklearn.cluster}
DECOMPOSITIONS = {"scikit-learn": sklearn.decomposition}
if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
    import sklearnex.cluster
    import sklearnex.decomposition

    CLUSTERS["intelex"] = sklearnex.cluster
    DECOMPOSITIONS["intelex"] = sklearnex.decomposition
