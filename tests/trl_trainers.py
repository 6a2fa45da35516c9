"""TRL's trainers on a small Llama, with or without lowtide."""

import random

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import lowtide.hf

WORDS = ["<pad>", "<eos>", *map(str, range(2046))]
BUDGET = 1500 << 10
"""Less than one batch's logits."""


def llama(folder, is_quantized=False):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    hf.set_seed(0)
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **special)
    )
    if torch.distributed.is_initialized():  # Only the first rank would save it.
        return model
    model.save_pretrained(folder)
    packing = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = hf.AutoModelForCausalLM.from_pretrained(folder, **packing if is_quantized else {})
    model.use_kernels = False  # On CUDA, it would download some.
    return model


def trainer(home, name, folder, base="lora", budget=BUDGET, **options):
    draw, model = random.Random(0), llama(folder, base == "4bit")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[name]
    rows = [
        {
            c: " " + " ".join(draw.choices(WORDS[2:], k=draw.randint(20, 36)))
            for c in ["prompt", *columns]
        }
        for _ in range(24)
    ]
    extras = {"memory": budget} if home is lowtide.hf else {}
    if name == "GRPO":
        options |= {"num_generations": 2, "max_completion_length": 12}
        extras["reward_funcs"] = lambda completions, **_: [float(len(each)) for each in completions]
    if base == "reference":
        extras["ref_model"] = llama(folder)
    else:
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        )
    usual = {"max_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    usual |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no"}
    usual |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    args = getattr(trl, f"{name}Config")(folder, **usual | options)
    if not args.use_cpu:
        args._n_gpu, args._setup_devices = 1, args.distributed_state.device
    return getattr(home, f"{name}Trainer")(
        model=model,
        args=args,
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=hf.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        ),
        **extras,
    )


def outcome(subject):
    subject.train()
    subject.evaluate()
    skipped = ("time", "per_second", "flos")
    history = [
        {
            key: float(value)
            for key, value in row.items()
            if not any(word in key for word in skipped)
        }
        for row in subject.state.log_history
    ]
    return history, {name: p for name, p in subject.model.named_parameters() if p.requires_grad}
