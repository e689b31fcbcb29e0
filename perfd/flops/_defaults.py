"""The defaults of config keys in transformers 5, apart from the sizes in _languages.py."""

TIED = {"tie_word_embeddings": True}
WINDOW = {"sliding_window": 4096}
GEMMA = {**TIED, **WINDOW, "head_dim": 256}
QWEN = {**WINDOW, "max_window_layers": 28}
QWEN_VL = {**WINDOW, "max_window_layers": 80}
MOE = {**QWEN, "decoder_sparse_step": 1}
MOE_2 = {**MOE, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
MOE_3 = {**MOE, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
GPT_OSS = {
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "head_dim": 64,
    "sliding_window": 128,
}
DEEPSEEK = {
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MODERNBERT = {**TIED, "local_attention": 128, "global_attn_every_n_layers": 3}
NO_ROPE = {"no_rope_layer_interval": 4}

# fmt: off
DEEPSEEK_V2 = {
    **DEEPSEEK, "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": None,
    "moe_intermediate_size": 1407, "first_k_dense_replace": 0, "num_nextn_predict_layers": None,
}
DEEPSEEK_V32 = {**DEEPSEEK, "index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
DEEPSEEK_V4 = {
    "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048,
    "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "hc_mult": 4,
    "sliding_window": 128, "index_topk": 512, "index_head_dim": 128, "index_n_heads": 64,
}
GLM4_MOE = {
    "n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
}
GLM_MOE_DSA = {
    **DEEPSEEK_V32, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256,
    "index_n_heads": 32,
}
MINIMAX = {"num_local_experts": 256, "num_experts_per_tok": 8, "head_dim": 128}
GEMMA4 = {
    **GEMMA, "sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256,
    "top_k_experts": None,
}
LLAMA4 = {
    **NO_ROPE, "head_dim": 128, "attention_chunk_size": 8192, "intermediate_size_mlp": 16384,
    "num_local_experts": 16, "num_experts_per_tok": 1, "interleave_moe_layer_step": 1,
}
LLAMA4_VISION = {
    "hidden_size": 768, "intermediate_size": 5632, "num_hidden_layers": 34, "num_channels": 3,
    "image_size": 448, "patch_size": 14, "pixel_shuffle_ratio": 0.5, "vision_output_dim": 7680,
    "projector_input_dim": 4096, "projector_output_dim": 4096,
}
QWEN3_5 = {
    "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16, "linear_key_head_dim": 128,
    "linear_num_value_heads": 32, "linear_value_head_dim": 128,
}
QWEN3_5_MOE = {
    **QWEN3_5, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "decoder_sparse_step": 1,
}
QWEN3_NEXT = {**QWEN3_5_MOE, "num_experts": 512, "num_experts_per_tok": 10}
NEMOTRON_H = {
    "hybrid_override_pattern": "ME*-", "head_dim": 128, "mamba_num_heads": 128,
    "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
}
# The language model of a mistral3 config that has no text_config.
MISTRAL_SMALL = {
    "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40, "head_dim": 128,
    "vocab_size": 131072, "sliding_window": None,
}
# fmt: on
