"""The forms in which programs report a failure."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from torchtriage.engine.signs import translated


class Weight(IntEnum):
    TROUBLE = 0
    """A word that may tell of a failure. It can withhold `ok`, and no more."""
    ERROR = 1
    """An operation failed. Jobs often go on from that."""
    DEATH = 2
    """A process ended badly. Nothing that it had buffered can come later."""
    GIVING_UP = 3
    """The program says that the job has failed. Its buffered steps may still follow."""


@dataclass(frozen=True)
class Sign:
    weight: Weight
    meaning: str
    matches: Callable[[str], object]
    triggers: tuple[str, ...] = ()
    """Literals by which it is found far from the end of a long log. Common words would slow the search."""


def _form(pattern: str) -> Callable[[str], object]:
    """Return a search that is compiled on first use: a log with a known cause needs none of them."""
    return partial(re.search, f"(?xi){pattern}")


_NOT_ZERO = r"""[\ :='"(\[]{0,4}(?:is\ |was\ |of\ )?(?:-?[1-9]\d{0,9}|0x0{0,7}[1-9a-f][0-9a-f]{0,7})\b(?![.,]\d)"""
_BAD_STATE = r"(?:failed|failure|error|crashed|killed|aborted|evicted|timeout|cancell?ed|node_fail|out_of_memory)"

_SHELL_ERROR = _form(
    r"""
      ^-?\S{1,200}:\ (?:\S{1,40}:\ )?line\ \d{1,6}:\ (?!warning)
    | ^-?(?:\S{0,40}/)?(?:ba|da|z|t?c|k)?sh:\ (?!warning|no\ job)
    | ^\S{1,200}(?:\.sh|slurm_script):\ (?:\w{1,12}\ \d{1,6}|\d{1,6}\ ?\w{1,4}):\ (?!warning)  # in any language
    | ^\S{1,200}:\ \d{1,6}:\ .{0,200}(?:not\ found|syntax\ error|can't)
    | ^[\w.-]{1,40}:\ (?:cannot|can't|unable|failed|invalid)\b
    | ^(?:cp|mv|rm|ln|mkdir|g?unzip|gzip|curl|wget|scp|ssh|docker):\ (?!warning|created)   # they speak only to complain
    | \bis\ not\ recognized\ as\ (?:an\ internal|the\ name|a\ name) | 不是内部或外部命令 | \bFullyQualifiedErrorId
    """
)
_TROUBLE = _form(
    r"""
      (?<![\w/=.-])(?:
        errors?|exceptions?|fail(?:s|ed|ing|ures?)?|fatal|crash\w{0,3}|abort(?:ed|ing)|kill(?:ed|ing)
      | die[ds]|dead(?:lock)?|OOM|out\ of\ (?:\w{1,9}\ )?memory
      | panic|cannot|can't|could\ ?n[o']t|unable|invalid|illegal|corrupt\w{0,3}|denied|refused|forbidden|unauthori[sz]ed
      | unsupported|incompatible|mismatch|unavailable|unreachable|exceeded|exhausted|insufficient|timed\ out|time-?out
      | hang(?:s|ing)?|hung|stuck|stalled|preempted|evicted|interrupted|terminating|diverged
      | not\ (?:found|enough|supported|defined|responding|exist)|no\ (?:such|space)|lost\ connection|connection\ lost
      | erreur|échec|fehler|fehlgeschlagen|erro|errore|ошибка|sig(?:term|int|hup)
      )(?![\w/=-]|\.\w)
    | 错误 | 异常 | 无法 | エラー | 오류 | 실패 | ^usage:\  | \^C
    """
)
# What `print(error)` leaves of an exception: its type, or the words that Python and libraries put in one.
_PRINTED_EXCEPTION = _form(
    r"""
      (?-i:(?<![\w/])(?:[A-Z]|nccl|cuda)\w{1,40}(?:Error|Exception)(?![\w/]|\W{1,4}\d{1,9}\.\d)|[A-Z]_FAILED\b)
    | \bhas\ no\ attribute | \b(?:keyword|positional)\ arguments?\b | \bout\ of\ (?:range|bounds) | \bvalues\ to\ unpack
    | \bnot\ (?:in\ list|callable|iterable|subscriptable|JSON\ serializable|yet\ supported|implemented) | \bNoneType\b
    | ^Expecting\ value | ^(?:unexpected|unrecogni[sz]ed|unknown|missing|expected)\ [a-z] | \bexiting\W{0,3}$
    | \bis\ (?:only\ supported|not\ available) | \bplease\ (?:install|compile) | \bdifferent\ shape | HYDRA_FULL_ERROR
    """
)
# Metrics, settings, and counts of nothing.
_COUNTS = re.compile(
    r"""
      \b(?:no|0|zero|without|not)\ (?:\w{1,20}\ ){0,2}
      (?:errors?|fail\w{0,4}|exceptions?|crash\w{0,2}|invalid|corrupt\w{0,3})\b
    | \b(?:errors?|fail\w{0,4}|time-?out|invalid|corrupt\w{0,3}|mismatch|killed|dead)\b
      (?:\ rate|\ ?\([^)]{0,20}\))?[\s:=|│"'▁-█]{1,60}(?:is\ |of\ )?(?:[\d.]|none|null|false|\[\]|tensor|$(?<=[▁-█]))
    | \b(?:fail\w{0,4}|invalid|corrupt\w{0,3})\ \w{1,20}:\ 0\b
    | \b(?:test|train\w{0,3}|val\w{0,7}|mean|squared|absolute|relative|standard|top-?\d|word|character)\ errors?\b
    """,
    re.VERBOSE | re.IGNORECASE,
)

TROUBLE = Sign(
    Weight.TROUBLE,
    "may tell of a failure",
    lambda text: translated.may_report_a_signal(text) or _TROUBLE(_COUNTS.sub("", text)) or _PRINTED_EXCEPTION(text),
)
SIGNS = (
    Sign(
        Weight.DEATH,
        "a process ended with a non-zero status",
        _form(
            rf"""
              \b(?:exit(?:ed|ing|s)?|return(?:ed)?|(?:ended|finished|terminated|completed|died)(?=\ with))[\ _-]?
              (?:with\ )?(?:error\ |exit\ )?(?:code|status|signal)(?!\W{{1,3}}20\d\b){_NOT_ZERO}   # HTTP has 200
            | \bexit(?:ed|ing)\ with{_NOT_ZERO}(?!\ [a-z]{{3}})
            | \bnon-?zero\ (?:exit|return|status|code) | \brc={_NOT_ZERO} | \bexited\ \([1-9]\d{{0,2}}\)
            | \.(?:py|sh)\ (?:returned|exited){_NOT_ZERO} | \bcode=(?:killed|dumped|exited,\ status=[1-9])   # systemd
            | ^\+{{1,4}}\ exit\ [1-9] | ^\[\d{{1,3}}\][+-]?\ [\d\ ]{{1,10}}exit\ [1-9]   # bash: tracing, and a job
            | \(failed\ [1-9]\d{{0,2}}\) | ^g?make(?:\[\d{{1,2}}\])?:\ \*\*\* | \bSystemExit:\ (?!0|None)
            | 退出代?码\W{{0,3}}为?\ ?-?[1-9]
            """
        ),
        ("exit code", "exit status", "exitcode", "exited with", "non-zero", "(failed ", "make: ***"),
    ),
    Sign(Weight.DEATH, "a signal ended a process", translated.reports_a_signal, ("core dumped", " killed  ")),
    Sign(
        Weight.DEATH,
        "a process was killed, or crashed in native code",
        _form(
            r"""
              \b(?:killed|terminated|died|exited|stopped)\ (?:by|with|on|due\ to|from)\ (?:a\ )?(?:signal|SIG[A-Z]{3})
            | (?-i:\bSIG(?:SEGV|ABRT|BUS|ILL|FPE|KILL)\b)(?![^.]{0,40}handler) | \bsegfault\ at | \baccess\ violation
            | ^(?:zsh|fish):\ .{0,120}\b(?:killed|abort|bus\ error|terminated|illegal) | \b(?:abort\ trap|killed):\ \d
            | ^\W{0,4}(?:terminated|aborted[.!]?)$
            | \bdouble\ free | \b(?:free|[mr]e?alloc|munmap_chunk|malloc_consolidate)\(\):\ \w     # glibc's heap
            | \bmalloc:\ \*\*\* | \bcorrupted\ (?:size\ vs|double-linked|top\ size)
            | \*\*\*\ [\w\ ]{1,30}\ detected\ \*\*\*
            | \bpure\ virtual\ method\ called | \blibc\+\+abi | \b(?:Address|Leak|Thread)Sanitizer: | \bstd::bad_alloc
            | \bpanicked\ at | ^panic:\  | \bCheck\ failed: | (?-i:\bOMP:\ Error|\bLLVM\ ERROR|MKL\ FATAL\ ERROR)
            | \bMPI_ABORT\ was | \bBAD\ TERMINATION | (?-i:^\[?F\d{3,4}\ \d\d:|^:?\ ?F\ \S{1,200}:\d{1,6}\])  # glog
            | \bOOMKilled\b(?!\W{1,4}false) | \bCrashLoopBackOff | \bhas\ stopped\ working
            """
        ),
        ("double free", "free(): ", "malloc(): ", " detected ***", "check failed:", "omp: error", "oomkilled"),
    ),
    Sign(
        Weight.DEATH,
        "a notebook's kernel died",
        _form(
            r"""
              \b(?:kernel|session|runtime)\b.{0,80}\b(?:died|crashed)\b | \bdead\ ?kernel | KernelRestarter:\ restart
            | \bnotebook\ tried\ to\ allocate\ more\ memory | 内核.{0,12}(?:挂掉|崩溃)
            """
        ),
    ),
    Sign(
        Weight.DEATH,
        "the interpreter or the program refused to start",
        _form(
            r"""
              \bpython[\d.w]{0,5}(?:\.exe)?:\ (?:can't\ (?:open|find)|No\ module\ named|Error\ while\ finding)
            | ^\S{1,200}:\ error:\ (?:the\ following\ arguments|unrecognized\ arguments|argument\ )
            """
        ),
        ("can't open file",),
    ),
    Sign(
        Weight.GIVING_UP,
        "the job is reported to have failed",
        _form(
            rf"""
              (?<![\w-])(?:training|job|run|experiment|pipeline|workflow)(?:\ \S{{0,40}}\d\S{{0,40}})?
              \ (?:has\ |was\ )?(?:failed|crashed|aborted|errored|cancell?ed)\b(?!\W{{1,3}}(?:0|false)\b)
            | (?-i:\b(?:FATAL|CRITICAL)\b) | \[(?:fatal|critical)\]
            | \b(?:aborting|giving\ up|cannot\ (?:continue|proceed))\b\W{{0,4}}$
            | \b(?:job\ ?)?(?:state|phase|reason)["']?\ ?[:=]\ ?["']?{_BAD_STATE}\b
            | ^\d{{1,12}}\S{{0,20}}[\ |].{{0,120}}(?-i:\b(?:FAILED|TIMEOUT|NODE_FAIL|OUT_OF_ME))  # sacct
            | ^\S{{1,100}}\ {{1,40}}\d/\d\ {{1,40}}(?-i:Error|Evicted|ImagePullBackOff)\b   # kubectl get pods
            | (?:训练|任务|运行)失败
            """
        ),
        ("training failed", "job failed"),
    ),
    Sign(
        Weight.ERROR,
        "a command or a system call failed",
        lambda text: translated.gives_an_os_error(text) or _SHELL_ERROR(text),
        (": command not found",),
    ),
    Sign(
        Weight.ERROR,
        "a JSON record reports an error",
        _form(
            rf"""
              ["'](?:err(?:or)?s?|exception|failure)(?:_?(?:message|msg|type|info|reason))?["']\ ?:\ ?
              (?:true | ["'](?!none|null|ok|no\b|n/a|nan|false)[^"'\d.-] | [{{\[]\ ?(?:$|["'{{]))
            | ["'](?:level|levelname|severity|status|status_str|result|outcome|type|output_type)["']\ ?:\ ?
              ["'](?:{_BAD_STATE}|critical|fatal|execution_error)["']
            | ["'](?:success|succeeded|ok)["']\ ?:\ ?false
            """
        ),
    ),
    Sign(
        Weight.ERROR,
        "an error was reported",
        _form(
            rf"""
              (?-i:(?<![\w/.=-])(?:ERROR|SEVERE|FAILED|FAILURE)   # a level, and not a metric
                (?![\w/.=-]|(?:\ RATE)?\W{{1,4}}[\d.]{{1,12}}(?:$|[\s,|])))
            | (?-i:^\W{{0,2}}E\d{{3,4}}\ \d\d:|\[E[\]:\ ]|^:?\ ?E\ \S{{1,200}}:\d{{1,6}}\]) | \[error\] | \blevel=error
            | \w(?<!\b0)\ (?:has\ |have\ )?(?:failed|crashed|died|timed\ out)
              (?:\ ?[:(]\ ?(?!0\b|false|none)\S | \ (?:with|because|due|after|at|on|in|for|to|during)\b | \W{{0,4}}$)
            | (?:^|[\]:|>-]\ )\W{{0,4}}(?:failed\ to|unable\ to|could\ ?n[o']t|cannot|can't)\ \w
            | (?:^|[\]:|>-]\ )\W{{0,4}}(?:fatal|error|exception|erreur|fehler|ошибка|错误|エラー|오류)
              (?:\ ?[:!]\ ?(?![\s\d.+-]|nan\b|none\b|tensor\(|\[[\s\d-])
              | \ (?:in|while|during|when|from|on|\w{{2,20}}ing)\ )
            | \b(?:error|exception)s?\ (?:has\ )?(?:occurr?ed|was\ (?:raised|thrown)|encountered|report\b)
            | \b(?:encountered|got|hit|raised)\ an\ (?:\w{{1,20}}\ )?(?:error|exception)
            | \b(?:unhandled|uncaught|unexpected|internal|fatal|runtime|cuda|nccl)
              \ (?:\w{{1,20}}\ )?(?:error|exception)\b
            | \bexception\ (?:type|message)\W{{1,5}}\w | \bstatus\ ?[:=]\ ?{_BAD_STATE}\b | \bwas\ cancell?ed\b
            | \[(?:Errno|WinError)\ -?\d | \bhas\ no\ attribute\ ' | \bNo\ module\ named\ \S
            | \b[1-9]\d{{0,5}}\ (?:failed|errors?)\b.{{0,80}}\ in\ \d{{1,6}}\.\d{{1,3}}s   # pytest
            | 失败(?!\W{{0,3}}(?:数量?|率)?\W{{0,3}}0) | 报错 | 出错 | 发生(?:错误|异常) | 失敗
            """
        ),
    ),
    TROUBLE,
)  # fmt: skip
"""The first that matches is a line's sign."""


def triggers() -> list[str]:
    """Return the literals by which the worst signs are found anywhere in a long log."""
    return [*(trigger for sign in SIGNS for trigger in sign.triggers), *translated.messages("core")]
