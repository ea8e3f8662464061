# The GPUs of one machine share the weights, gradients and optimizer state.
#   accelerate launch --config_file configs/accelerate/fsdp.yaml --num_processes 8 -m gspo_trainer gsm8k
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
mixed_precision: "no"  # model.precision decides
num_machines: 1
num_processes: 2
