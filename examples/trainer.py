"""LoRA fine-tuning with Hugging Face's Trainer. One line differs from the usual script."""

import sys
import tempfile
from pydoc_data.topics import topics

import peft
import transformers

import lowtide.hf

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(name: str = NAME) -> list[dict[str, float]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    texts = [tokenizer(text, truncation=True, max_length=128) for text in topics.values()]
    with tempfile.TemporaryDirectory() as folder:
        trainer = lowtide.hf.Trainer(  # It was transformers.Trainer, without memory=.
            memory="200MiB",
            model=model,
            args=transformers.TrainingArguments(folder, max_steps=4, logging_steps=1),
            train_dataset=texts,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        trainer.train()
    print(trainer.plan)
    return trainer.state.log_history


if __name__ == "__main__":
    main(*sys.argv[1:])
