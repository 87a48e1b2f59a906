"""Models and data sets that cannot be downloaded."""

import re

from torchtriage.catalogue.jobs.paths import PathMissing, missing_path
from torchtriage.engine.case import Hit
from torchtriage.engine.rules import on, on_unknown
from torchtriage.model.diagnosis import Diagnosis, Standing
from torchtriage.model.report import Fix

_REPOSITORY = (
    r"(?:huggingface|hf)\.co/(?:api/)?(?:models/)?((?:datasets/)?(?!docs/|settings/|api/)[\w.-]{1,96}/[\w.-]{0,95}\w)"
)
_NO_SUCH_REPOSITORY = (
    "is not a local folder {and is not a valid model identifier|or a valid repository name}",
    "Repository Not Found for url",
    "doesn't exist on the {Hub|Hugging Face Hub}",
)
_FOLLOWING_ERRORS = r"Client Error|Unauthorized|Forbidden|huggingface|NoneType|Hub"
_DOWNLOADING = r"huggingface_hub/(?!inference)|torch/hub\.py|download|urlretrieve|urlopen|from_pretrained"
_NO_CONNECTION = r"(?i)urlopen error|Max retries|timed out|resolution|unreachable|SSL|Proxy|Connection|HTTP Error"
_FROM_A_HOST = r"urlopen error|huggingface\.co|github(?:usercontent)?\.com|download\.pytorch\.org|CERTIFICATE_VERIFY"
_SAYS_NOT_FETCHED = (
    r"(?i)(?:fail(?:ed)? to|unable to|can(?:no|')t|could ?n[o']t) (?:be )?(?:download|clone(?! object))|download failed"
)
_LOG_IN = Fix(
    "log in with a token that may read it, or set `HF_TOKEN` (older releases: `huggingface-cli login`)", "hf auth login"
)


class ModelAccessDenied(Diagnosis, id="model-access-denied"):
    """A gated or private model needs a token, or accepted terms.

    The Hub gives a gated repository only to an account that was granted access, and answers for a private one as if
    it did not exist.
    Fix: Accept the terms on the model's page, and log in with `hf auth login` or set `HF_TOKEN`.
    """

    outranks = (PathMissing,)


class DownloadFailed(Diagnosis, id="download-failed"):
    """A model or a data set could not be downloaded.

    Compute nodes often have no internet, a proxy may be in the way, and the links in old projects go dead.
    Fix: Download the files elsewhere and pass their folder, or set `HTTPS_PROXY` or `HF_ENDPOINT`.
    """


@on(
    "Cannot access gated repo for url",
    "You are trying to access a gated repo",
    "is a gated {repository|dataset on the Hub}",
    "is restricted{. You must| and you are not in the authorized list}",
    "is gated. You must be authenticated",
    "is awaiting a review from the repo authors",
    "enable access to public gated repositories",
    "It might be because the {pipeline|model|repository} is private or gated",
    "Token is required (`token=True`), but no token found",
    "Invalid {user token|token passed|credentials in Authorization header}",
    "User Access Token {...80} is expired",
    "GatedRepoError",
    "but a Hugging Face token was not found",
)
def gated(hit: Hit) -> Diagnosis:
    named = hit.case.mentions(_REPOSITORY) or hit.case.logged(r"Could not download '([\w./-]{1,200})'")
    return ModelAccessDenied.certain(
        f"{f'`{named[1]}`' if named else 'the model'} is gated or private, and this process has no token with access",
        "request access and accept the terms on its page on the Hub, with the token's account",
        _LOG_IN,
    ).explaining(PathMissing, DownloadFailed, text=_FOLLOWING_ERRORS)


@on(*_NO_SUCH_REPOSITORY)
def no_such_repository(hit: Hit) -> Diagnosis:
    """The Hub does not tell a private repository from one that does not exist."""
    repository = hit.case.mentions(_REPOSITORY)
    named = hit.case.said("Error: {name:text} is not a local folder")
    name = named["name"].rpartition(" ")[2] if named else repository[1] if repository else ""
    diagnosis = missing_path(hit, name, "if it is meant as an id on the Hub, check its spelling (`owner/name`)")
    return (
        diagnosis.advising("if the repository is private, log in with `hf auth login` or set `HF_TOKEN`")
        .noting("it is neither a local folder nor a public repository on the Hub")
        .explaining(text=_FOLLOWING_ERRORS)
        .ranked(Standing.WEAK)
    )


@on(
    "We couldn't connect to '{...60}' to load",
    "An error happened while trying to locate the file{|s} on the Hub",
    "outgoing traffic has been disabled",
    "Couldn't reach {...200} on the Hub",
    "offline mode is enabled. To disable it",
)
def hub_unreachable(hit: Hit) -> Diagnosis:
    # An id on the Hub is "owner/name", so anything else was meant as a folder.
    if folder := re.search(r"looks like ((?:[./~]|[A-Z]:|\S{1,200}/\S{1,200}/)\S{0,400}) is not the path", hit.message):
        return missing_path(hit, folder[1]).explaining(DownloadFailed, text=_FOLLOWING_ERRORS).ranked(Standing.WEAK)
    return (
        DownloadFailed.likely(
            "the files are not in the local cache, and the Hub is out of reach or turned off",
            "check the network, `HTTPS_PROXY` and `HF_HUB_OFFLINE`, or set `HF_ENDPOINT` to a mirror",
            "or download them elsewhere and pass their folder; if you did pass one, that path does not exist",
        )
        .explaining(PathMissing, text=f"{_FOLLOWING_ERRORS}|connect|timed out|resolution|unreachable|SSL")
        .ranked(Standing.WEAK)
    )


@on_unknown
def refused_by_the_hub(hit: Hit) -> Diagnosis | None:
    """Without the Hub's own explanation, which would follow."""
    refused = re.search(
        r"40[13] Client Error.{0,40}huggingface\.co/(?!\S{0,300}(?:commit|create|preupload))", hit.message
    )
    return gated(hit).hedged().ranked(Standing.WEAK) if refused and not hit.case.said(*_NO_SUCH_REPOSITORY) else None


@on_unknown
def connection_failed(hit: Hit) -> Diagnosis | None:
    text = hit.error.headline[:400] if hit.error else ""
    is_a_download = hit.within(_DOWNLOADING) or re.search(_FROM_A_HOST, text)
    if not ((is_a_download and re.search(_NO_CONNECTION, text)) or re.search(_SAYS_NOT_FETCHED, text)):
        return None
    advice = (
        "check the link, the network and `HTTPS_PROXY`; or fetch the file elsewhere, and put it where the job looks"
    )
    certificates = "update the SSL certificates (`pip install -U certifi`), or name the proxy's in `SSL_CERT_FILE`"
    diagnosis = DownloadFailed.likely("a download failed", certificates if "CERTIFICATE" in text else None, advice)
    return diagnosis.ranked(Standing.WEAK).explaining(text="connect|timed out|resolution|unreachable|SSL")
