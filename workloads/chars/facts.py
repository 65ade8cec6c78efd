"""The constants of `chars`, which is not one of the benchmark's workloads."""

from dataclasses import replace

from algoray.datasets import chars
from algoray.runner.facts import Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.finewebedu_lm.facts import SIZES, Decoder
from algoray.workloads.finewebedu_lm.metrics import Perplexity

# From the large model's smaller first weights, Adam stays on a plateau for as long as luck has it.
_MODEL = Decoder(chars.VOCABULARY, length=32, width=48, layers=2, heads=3, hidden=96, init_std=0.15)

FACTS = Facts(
    name="chars",
    summary="Character transformer on Python's manual, or on any text; needs no preparation",
    kind="development",
    target=Target("loss", validation=2.4, test=None, higher_is_better=False),
    budget_s=60,
    eval_period_s=1,
    step_hint=200,
    batch_size=32,
    eval_batch_size=1_024,
    # The size of the training split depends on the text.
    examples=Examples(30_000, chars.EVALUATED, chars.EVALUATED, chars.EVALUATED),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=chars.Characters(_MODEL.length),
    metric=Perplexity(),
    model=_MODEL,
    shrink=lambda facts: replace(
        facts, model=replace(_MODEL, width=16, layers=1, heads=2, hidden=32), batch_size=8
    ),
    sizes=SIZES,
    kernels=Kernels(one_thread=True),
    supports_bf16=True,
)
WORKLOADS = (FACTS,)
