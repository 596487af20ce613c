# The runtime environment of jobs/build.py and jobs/curate.py. Each node installs sgt-ray from the
# uploaded clone, beside the Ray that the cluster already has.
pip:
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}[s3,trafilatura]
config:
  setup_timeout_seconds: 1200
