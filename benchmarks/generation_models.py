"""Writes the models of generation.py with onnxruntime's model builder: generation_models.py FOLDER [NAME...]

It needs torch, transformers and onnxruntime-genai, which may be in an environment of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch
import transformers

PUBLISHED = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "whisper": "openai/whisper-tiny"}
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SIZES |= {"max_position_embeddings": 256, "initializer_range": 0.3, "tie_word_embeddings": False}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
HYBRID = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}


def qwen():
    text = SIZES | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
    }
    text |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    text["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    return transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    )


TINY = {
    "gemma2": lambda: transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(**SIZES, num_hidden_layers=2, head_dim=16, sliding_window=8)
    ),
    "lfm2": lambda: transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(**SIZES, **HYBRID, block_auto_adjust_ff_dim=False)
    ),
    "lfm2_moe": lambda: transformers.Lfm2MoeForCausalLM(
        transformers.Lfm2MoeConfig(
            **SIZES,
            **HYBRID,
            num_dense_layers=1,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=64,
        )
    ),
    "qwen3_5": qwen,
}


def build(name, folder):
    source = ["-m", PUBLISHED.get(name)]
    if name in TINY:
        torch.manual_seed(0)
        TINY[name]().save_pretrained(folder / "source")
        transformers.AutoTokenizer.from_pretrained(PUBLISHED["smollm2"]).save_pretrained(folder / "source")
        source = ["-i", folder / "source"]
    flags = ["-o", folder, "-p", "fp32" if name == "whisper" else "int4", "-e", "cpu", "-c", folder / "cache"]
    flags += ["--extra_options", "hf_token=false", *(["exclude_embeds=false"] if name == "qwen3_5" else [])]
    subprocess.run(
        [sys.executable, "-m", "onnxruntime_genai.models.builder", *source, *flags],
        check=True,
        stdout=subprocess.DEVNULL,
    )


if __name__ == "__main__":
    for each in sys.argv[2:] or [*PUBLISHED, *TINY]:
        build(each, Path(sys.argv[1], each))
