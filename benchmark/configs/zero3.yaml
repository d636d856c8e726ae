# Weights are sharded too, the frozen models' included. Batch sizes and clipping come from the script's flags.
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  deepspeed_multinode_launcher: standard
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
