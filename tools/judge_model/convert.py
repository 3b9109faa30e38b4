"""Downloads a SmolLM3 model, and writes it as the GGUF file that llama.cpp reads.

conda-forge's llama.cpp comes without its converter. This runs with ``requirements.txt``.
"""

import json
import sys
from pathlib import Path

import gguf
from gguf.utility import SafetensorsLocal
from huggingface_hub import snapshot_download

FILES = ["config.json", "tokenizer.json", "*.safetensors"]


def convert(directory, target):
    config, tokenizer = (json.loads((directory / name).read_bytes()) for name in FILES[:2])
    writer = gguf.GGUFWriter(target, "smollm3")
    describe_network(writer, config)
    describe_tokenizer(writer, config, tokenizer)
    for path in sorted(directory.glob(FILES[2])):
        add_weights(writer, config, path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_network(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, config, tokenizer):
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary | special, key=(vocabulary | special).get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if token in special else kinds.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [token if isinstance(token, str) else " ".join(token) for token in merges]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def add_weights(writer, config, path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    bf16 = gguf.GGMLQuantizationType.BF16
    for name, tensor in SafetensorsLocal(path).tensors.items():
        assert tensor.dtype == "BF16", f"{name} is {tensor.dtype}"
        rows = tensor.mmap_bytes().reshape(*tensor.shape[:-1], -1)
        if count := heads.get(name.split(".")[-2]):
            # Transformers rotates the two halves of a head, and llama.cpp neighbouring pairs.
            rows = rows.reshape(count, 2, -1, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)
        gguf_name = names.get_name(name, try_suffixes=[".weight"])
        if len(tensor.shape) == 1:
            writer.add_tensor(gguf_name, gguf.dequantize(rows, bf16))
        else:
            writer.add_tensor(gguf_name, rows, raw_dtype=bf16)


if __name__ == "__main__":
    model, target = sys.argv[1:]
    convert(Path(snapshot_download(model, allow_patterns=FILES)), target)
