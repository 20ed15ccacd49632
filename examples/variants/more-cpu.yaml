# Does checkout get faster with more CPU and its cache on?
experiment: checkout-cpu
variant: more-cpu
target:
  name: checkout
allow: [replicas, env, resources]
traffic: isolated
changes:
  replicas: 2
  containers:
    web:
      env:
        CACHE: on
      resources:
        limits:
          cpu: 2
