apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, workers.yaml]
images:
  # Where you pushed the image that the Dockerfile builds.
  - {name: fedstride, newName: fedstride, newTag: local}
