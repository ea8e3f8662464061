# Teach a 256M model that sees to name the clothes in Fashion-MNIST's pictures (Xiao et al. 2017, Zalando, MIT).
#
#   apt install dataset-fashion-mnist
#   python configs/tools/fashion_mnist.py /usr/share/datasets/fashion-mnist
#   gspo-train fashion_mnist data.eval_path=fashion_test.parquet
steps: 6
rewards: tools/fashion_mnist.py:names_it

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # A picture has 28 x 28 pixels. By default the processor would make 17 tiles of 512 x 512 of it.
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:
  path: fashion_train.parquet
  prompt_template: >-
    The options are: T-shirt, Trousers, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Boot.
    <image>Which of them is in the picture? Answer with one word.

warm_start:
  path: ${data.path}
  completion_column: answer
  per_completion: 20
  epochs: 4

rollout:
  max_new_tokens: 8

scoring:
  workers: 0  # the check is quick

eval:
  max_prompts: 200
