# All that a notebook's user needs for %cluster kubernetes, in one namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: glue-ray-user
rules:
  # Make, find and end sessions' clusters.
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, delete]
  # Say what a start is waiting for, and why a pod died.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Read the token that KubeRay makes for each cluster.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  # Reach the head's dashboard.
  - apiGroups: [""]
    resources: [pods/proxy]
    verbs: [get, create, update]
  # Reach it where the API server's proxy cannot. From Kubernetes 1.35 this needs `create` too.
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
