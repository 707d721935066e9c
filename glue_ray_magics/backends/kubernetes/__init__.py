"""The provider that makes a Ray cluster for each session on Kubernetes, through KubeRay."""
