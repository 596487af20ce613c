# The runtime environment of jobs/train.py. Each node installs sgt-ray from the uploaded clone,
# beside the Ray that the cluster already has.
pip:
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}[s3,train]
  - torch==2.13.0 # As in constraints.txt. It is built for CUDA 13.0, which needs driver 580 or later.
config:
  setup_timeout_seconds: 1200
