"""Supervised fine-tuning with TRL and LoRA. One line differs from the usual script."""

import sys
import tempfile
from pydoc_data.topics import topics

import datasets
import peft
import torch
import trl

import lowtide.hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(name: str = NAME) -> None:
    with tempfile.TemporaryDirectory() as folder:
        has_gpu = torch.accelerator.is_available()
        sizes = {"max_length": 128, "per_device_train_batch_size": 4, "max_steps": 3}
        trainer = lowtide.hf.SFTTrainer(  # It was trl.SFTTrainer, without memory=.
            memory="200MiB",
            model=name,
            args=trl.SFTConfig(folder, logging_steps=1, bf16=has_gpu, use_cpu=not has_gpu, **sizes),
            train_dataset=datasets.Dataset.from_dict({"text": list(topics.values())}),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
    print(trainer.plan)


if __name__ == "__main__":
    main(*sys.argv[1:])
