# The runtime environment of jobs/train.py and jobs/mix.py, and of a build with `score.model`. Each
# node installs sgt-ray from the uploaded clone, beside the Ray that the cluster already has.
pip:
  - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}[s3,trafilatura,train,transformers,wandb]
  - torch==2.13.0 # As in constraints.txt. It is built for CUDA 13.0, which needs driver 580 or later.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "900" # `ray job stop` would kill a run 3 seconds after its SIGTERM.
config:
  setup_timeout_seconds: 1200
