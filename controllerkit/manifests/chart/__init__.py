"""A Helm chart, made from the same objects as the kustomize base."""
