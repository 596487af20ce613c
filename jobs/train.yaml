# The runtime environment of jobs/train.py. Each node installs sgt-ray from the uploaded clone,
# beside the Ray that the cluster already has.
pip:
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}[s3,train]
config:
  setup_timeout_seconds: 1200
