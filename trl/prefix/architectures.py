"""Written by `make sweep`, with transformers 5.27.1. Any other architecture falls back."""

# A tree gives the gradient of each sequence run alone.
SHARED_PREFIXES = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bamba beam biogpt bitnet codegen cohere cohere2
    cohere2_moe cohere2_vision cosmos3_omni ctrl cwm deepseek_v2 deepseek_v3 deepseek_vl deepseek_vl_hybrid dots1 ergo
    ernie4_5 ernie4_5_moe exaone exaone4 exaone4_5 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3
    gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm_ocr glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    granite_docling granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax hyperclovax_vision_v2 idefics2 idefics3 internlm3 internvl iquestcoder jais2
    jetmoe kimi_k25 kimi_linear laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llava llava_next
    llava_next_video llava_onevision llava_onevision1_5 longcat_flash mamba2 mellum mimo_v2_flash minicpm3
    minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3
    mistral mistral3 mistral4 mixtral modernbert-decoder moshi moss_transcribe_diarize muse_glimmer nanochat
    nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 param2moe persimmon phi phi3 phi4_multimodal
    pp_chart2table qianfan_ocr qwen2 qwen2_5_vl qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
    qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe sarvam_mla sarvam_moe seed_oss shieldgemma2
    smollm3 smolvlm solar_open starcoder2 vaultgemma video_llama_3 video_llava vipllava youtu zamba2
    """.split()
)
# The decoding loop gives the logits of each sequence run alone.
GROUPED_ROLLOUTS = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bamba beam bert bert-generation biogpt bitnet
    bloom codegen cohere cohere2 cohere2_moe cohere2_vision cosmos3_omni ctrl cwm deepseek_v2 deepseek_v3 deepseek_v4
    deepseek_vl deepseek_vl_hybrid diffllama doge dots1 electra ergo ernie ernie4_5 ernie4_5_moe exaone exaone4
    exaone4_5 exaone_moe falcon falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4
    gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm4v_moe glm_ocr
    glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_docling
    granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax hyperclovax_vision_v2 idefics2 idefics3 inkling2_loop_text inkling2_text
    inkling_text internlm3 internvl iquestcoder jais2 jamba kimi_k25 kimi_linear laguna lara_mini lfm2 lfm2_moe
    lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4 llama4_text llava llava_next llava_next_video llava_onevision
    llava_onevision1_5 longcat_flash mamba2 megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr
    minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3 mistral mistral3 mistral4
    mixtral mllama modernbert-decoder moss_transcribe_diarize muse_glimmer nanochat nemotron nemotron_h olmo olmo2
    olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 param2moe persimmon phi phi3 phi4_multimodal phimoe pp_chart2table
    qianfan_ocr qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_vl qwen3_vl_moe qwen4 qwen4_moe qwen4_moe_text qwen4_text rembert roc_bert roformer sarvam_mla
    sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open stablelm starcoder2 vaultgemma video_llava vipllava
    xglm youtu zamba zamba2
    """.split()
)
