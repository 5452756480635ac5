"""`learn`."""

from __future__ import annotations

import sys
from argparse import Namespace

from tqdm import tqdm

from .. import learning
from ..backend import TableHandler, claim, get_executor, onnxruntime
from .loading import open_model


def learn(arguments: Namespace) -> int:
    onnxruntime().set_default_logger_severity(3)  # it warns of forms that no user chose
    module = arguments.model and open_model(arguments, arguments.model)
    get_executor(arguments.executor)
    claim(arguments.output)
    claim(arguments.journal)
    with tqdm(leave=False, unit="step", mininterval=1 if sys.stderr.isatty() else 20) as bar:

        def progress(step: str, done: int, total: int) -> None:
            if done <= bar.n or total != bar.total:
                bar.reset(total)
            bar.set_postfix_str(step, refresh=False)
            bar.update(done - bar.n)

        target = learning.learn(
            arguments.executor,
            arguments.output,
            model=module,
            jobs=arguments.jobs,
            timeout=arguments.timeout,
            journal=arguments.journal,
            progress=progress,
        )
    assert isinstance(target, TableHandler)
    denied = sum(len(form.unless) for forms in target.forms.values() for form in forms) + sum(
        map(len, target.denials.values())
    )
    opsets = " to ".join(map(str, target.opsets))
    print(f"wrote {arguments.output}: {len(target.forms)} operators in opsets {opsets}, less {denied} forms")
    return 0
