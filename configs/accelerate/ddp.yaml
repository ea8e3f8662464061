# Every GPU of one machine holds the whole model.
#   accelerate launch --config_file configs/accelerate/ddp.yaml --num_processes 8 -m gspo_trainer gsm8k
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # model.precision decides
num_machines: 1
num_processes: 2
