# docs/kubernetes.md explains these.

server:
  # Built from training_images/airflow.Dockerfile.
  image: ""
  # A Secret with STARLOOM_DATABASE_URL, STARLOOM_CATALOG_KEY and STARLOOM_TOKEN. There are no defaults.
  secret: ""
  replicas: 2
  # Further settings, such as STARLOOM_PATIENCE.
  env: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}

# Each runs `starloom serve`. For example:
#   news-ctr: {model: news-ctr, space: news, replicas: 3, secret: news-serving}
serving: {}

# For the server and the model servers.
pods:
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  volumes: []
  volumeMounts: []

# The planner does the evicting, so neither class lets kube-scheduler preempt anything.
priorityClasses:
  high: 1000
  low: -5

# The site profile.
workers:
  cpu:
    # Built from training_images/cpu.Dockerfile.
    image: ""
    cpus: 1
    memory: 2Gi
