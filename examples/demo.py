"""A model answers a question about 8,000 tokens of Python's manual, and we see which sentences it read."""

import argparse
import re
import resource
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What happens when a private name is mangled?"
ANSWER_BEGINS = "The transformation inserts the class name, with"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=8000, help="length of the text (default: %(default)s)")
length = parser.parse_args().tokens

torch.set_grad_enabled(False)
transformers.logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="flash_scores", dtype=torch.float32)

# The heads that copy are those that, on random tokens repeated, look just after the earlier occurrence.
repeated = torch.randint(1000, 20000, (1, 100), generator=torch.Generator().manual_seed(0)).repeat(1, 2)
copying = torch.cat(model(repeated, output_attentions=True).attentions, dim=1)[0].diagonal(-99, -2, -1).mean(-1)
heads = copying.topk(8).indices

manual = " ".join(" ".join(topics.values()).split())
text = tokenizer.decode(tokenizer(manual, truncation=True, max_length=length).input_ids)
chat = [{"role": "user", "content": f"{text}\n\n{QUESTION}"}, {"role": "assistant", "content": ANSWER_BEGINS}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True)
inputs = tokenizer(prompt, return_tensors="pt")
tokens = inputs.input_ids.shape[1]
print(f"{NAME} is reading {tokens:,} tokens...", flush=True)

start = time.perf_counter()
output = model.generate(**inputs, max_new_tokens=14, output_attentions=True, return_dict_in_generate=True)
attentions = torch.cat(hfa.stitch(output), dim=1)  # [1, layers * heads, tokens, tokens], and still lazy
answer_rows = attentions[0, heads, tokens - 1 :]
sentences = list(re.compile(r"\S.*?(?:[.:] |$)").finditer(prompt, prompt.index(text), prompt.index(text) + len(text)))
spans = [(inputs.char_to_token(each.start()), inputs.char_to_token(each.end() - 2) + 1) for each in sentences]
mass = hfa.span_mass(answer_rows, spans).mean((0, 1))
seconds = time.perf_counter() - start

print(f"\nQ: {QUESTION}\nA: {ANSWER_BEGINS}{tokenizer.decode(output.sequences[0, tokens:], skip_special_tokens=True)}")
print(f"\nWhere its {len(heads)} copying heads looked, among {len(sentences)} sentences:")
for share, index in zip(*mass.topk(3)):
    print(f"  {share:4.0%}  token {spans[index][0]:>5,}  {sentences[index][0][:140].strip()}")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"\nAll {attentions.shape[1]} heads' attention, on the {attentions.backend} kernel:", end=" ")
print(f"{seconds:.0f} s, {peak / 2**30:.1f} GiB at peak.")
print(f"Eager attention would need {attentions.numel() * 4 / 2**30:.1f} GiB for the weights alone.")
