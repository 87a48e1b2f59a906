"""What a failure's surroundings tell about the batch that failed. The phrases count only in a person's words."""

import re

from torchtriage.engine.case import Hit

_BATCH_OF_ONE = r"""(?x)
    (?:batch|\bbs\b) [\w`'"\ -]{0,16}? (?:[=:]=?|\b(?:of|is|to|as|equals?|was)\b|[为是成])? [\ `'"]{0,3}
      (?<![\w.])(?:1|one)(?!\.?\d|\w|\ ?/)
  | \b(?:single|(?:only|just|exactly|has|holds|contains|with|gets?)\ (?:1|one))
      \ (?:sample|image|example|item|element|instance|sentence|graph|row|input|data\ ?point)\b
  | (?:只有|剩下?)[一1]\ ?[个张条] | batch.{0,8}[为是成]1(?!\d)
"""
_LAST_BATCH = r"""(?x)
    \b(?:last|final|remaining|leftover|incomplete|partial|smaller)\ (?:\w{1,12}\ )?(?:mini-?)?(?:batch|iter|step)
  | \bend\ of\ (?:(?:the|an|each|every|one|first|1st)\ ){1,2}epoch
  | (?:not|n't)\ (?:\w{1,12}\ )?(?:divisible|a\ multiple|divide)
  | drop_last(?!['"]?\ ?[=:]) | 最后一?[个批] | 最後のバッチ
"""
_BATCH_CHANGED = r"""(?x)
    \b(?:chang|increas|rais|bump|lower|reduc|decreas|different|other|another|only\ works)\w{0,4}\b [^.\n]{0,30} batch
  | batch[\ _-]?size [^.\n]{0,30} \b(?:other\ than|greater|larger|bigger|more\ than|>\ ?1)
"""
_SEVERAL_GPUS = r"multi(?:ple)?.?gpu|(?:[2-8]|two|four|several|than (?:1|one)) gpus?|CUDA_VISIBLE_DEVICES=\d,\d|多卡"
_BATCH_COUNTER = re.compile(
    r"""
    (?: \bbatch(?:es)?\W{1,4}                                    # Batch 7/8
      | \bepoch\W{0,4}\d.{0,60}?\b(?:step|iter\w{0,6})\W{1,4}    # without an epoch, these count the whole run
      | \bepoch\W{0,4}\d[\d/]{0,12}\W{0,3}\[\ {0,8}              # Epoch: [3][7/8]
      | (?:^|\b(?:epoch\W{0,3}\d|train|val|eval|test)[^|%]{0,40}?(?<!epoch)(?<!epochs):)
        \ {0,4}\d{1,3}%(?:\|[^|]{0,400}\|)?\ {1,8}               # a progress bar that is not of loading or of epochs
    ) (?P<done>\d{1,7})\ ?/\ ?(?P<total>\d{1,7})\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
_COUNTER_REACH = 200  # lines: room for several chained tracebacks between the counter and the message
_LONGEST_COUNTER_LINE = 600  # a progress bar as wide as a large terminal


def batch_of_one(hit: Hit) -> bool:
    """Return whether the batch size is 1, or the batch is said to hold one sample."""
    return hit.case.facts.batch_size == 1 or bool(hit.case.reported(_BATCH_OF_ONE))


def at_last_batch(hit: Hit) -> bool:
    """Return whether this process's batch counter stopped one short of its end, or the last batch is blamed."""
    failing = hit.line
    nearby = (line for line in hit.case.log.lines if 0 <= failing.order - line.order < _COUNTER_REACH)
    own = (line for line in nearby if line.file == failing.file and line.rank in (None, failing.rank))
    latest_first = sorted(own, key=lambda line: -line.order)
    counters = (_BATCH_COUNTER.search(line.text[:_LONGEST_COUNTER_LINE]) for line in latest_first)
    counter = next(filter(None, counters), None)
    one_short = counter and 0 < int(counter["done"]) == int(counter["total"]) - 1
    return bool(one_short or hit.case.reported(_LAST_BATCH))


def batch_was_changed(hit: Hit) -> bool:
    """Return whether the failure is said to come with another batch size."""
    return bool(hit.case.reported(_BATCH_CHANGED))


def names_data_parallel(hit: Hit) -> bool:
    """Return whether the traceback or the report shows DataParallel, or a run saw it split the batch."""
    if hit.error and hit.error.recorded:
        return hit.error.split is not None and hit.error.split.replicas > 1
    return hit.in_replica or bool(hit.case.mentions(r"(?<!Distributed)Data ?Parallel"))


def under_data_parallel(hit: Hit) -> bool:
    """Return whether DataParallel is named, or the report speaks of several GPUs.

    A process for each GPU is something else, and so is a model of billions of parameters, which is split among them.
    """
    distributed = hit.line.rank is not None or hit.case.mentions(r"Distributed|\bDDP|device_map|\b\d{1,3}B\b")
    return names_data_parallel(hit) or bool(hit.case.reported(_SEVERAL_GPUS) and not distributed)
