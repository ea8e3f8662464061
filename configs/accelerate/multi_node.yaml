# FSDP over several machines, which must share output_dir. On each machine, with its own rank:
#   accelerate launch --config_file configs/accelerate/multi_node.yaml --machine_rank 0 --main_process_ip HOST \
#     -m gspo_trainer paper output_dir=SHARED/run
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
mixed_precision: "no"  # model.precision decides
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
