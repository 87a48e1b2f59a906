"""Ranks that cannot reach each other."""

import re

from torchtriage.engine.case import Case, Hit
from torchtriage.engine.rules import on
from torchtriage.model.diagnosis import Diagnosis, Standing, Unrecognized
from torchtriage.model.report import Fix

NCCL_SYSTEM_ERROR = ("ncclSystemError", "unhandled system error", "NCCL error in{...160}system error")
DEBUG_NCCL = "run again with `NCCL_DEBUG=INFO`: the first line with WARN names the call that failed"
_REACH_THE_MASTER = (
    "set `MASTER_ADDR` to an address of rank 0's node that the others can reach, and open `MASTER_PORT` there"
)
_NAME_THE_INTERFACE = (
    "name the interface that joins the nodes: `NCCL_SOCKET_IFNAME=eth0` (for Gloo, `GLOO_SOCKET_IFNAME`)"
)
_WITHOUT_INFINIBAND = "`NCCL_IB_DISABLE=1` falls back to TCP, which is slower"
_DISTRIBUTED = (
    r"(?i)c10d|torch[./\\]distributed|TCPStore|init_process_group|torchrun|rendezvous|master_port|\bDDP\b|nccl"
)
_PEER_ENDED = r"(?i)reset by peer|closed by (?:remote )?peer|remote process"
_SEVERAL_NODES = (
    r"(?:multi|cross|inter|worker|master|second|other)[- ]?node"
    r"|(?:two|\d+|multiple|across) (?:nodes|machines|servers|hosts)"
)


class InterconnectFailure(Diagnosis, id="interconnect-failure"):
    """The ranks cannot reach each other.

    NCCL or Gloo chose a network interface that does not connect the nodes, or InfiniBand or peer-to-peer transfers do
    not work.
    Fix: Run with `NCCL_DEBUG=INFO`, and set `NCCL_SOCKET_IFNAME`. `NCCL_IB_DISABLE=1` and `NCCL_P2P_DISABLE=1` isolate
    the link.
    """

    @classmethod
    def in_a_system_call(cls, case: Case) -> "InterconnectFailure":
        message = "a system call under NCCL failed, most often one on the network"
        return cls.likely(message, _share_the_network(case), _NAME_THE_INTERFACE, DEBUG_NCCL).ranked(Standing.WEAK)

    @classmethod
    def behind_a_timeout(cls, message: str, at_first_use: bool) -> "InterconnectFailure":
        """Return the diagnosis for a call that every rank has made."""
        return cls.likely(
            f"{message}, so its data did not get through",
            "try `NCCL_P2P_DISABLE=1` within a node (if that helps, turn off IOMMU or ACS), and between nodes "
            "`NCCL_IB_DISABLE=1` with `NCCL_SOCKET_IFNAME`"
            if at_first_use
            else "look for Xid lines and link errors in each node's `dmesg`, and resume from a checkpoint",
            DEBUG_NCCL,
        )


def _share_the_network(case: Case) -> str | None:
    in_docker = case.mentions("docker") or case.logged(r"NCCL INFO .{0,60}(?:docker0|eth0):172\.17\.")
    return "give each container the host's network: `docker run --network=host`" if in_docker else None


def is_distributed(hit: Hit) -> bool:
    """Return whether an error that any network program can have is torch.distributed's."""
    return bool(re.search(_DISTRIBUTED, hit.message) or hit.case.mentions(_DISTRIBUTED))


def may_be_local(hit: Hit) -> bool:
    """Return whether nothing ties NCCL's system error to another rank or to another node."""
    across_nodes = hit.case.reported(_SEVERAL_NODES) or hit.case.logged(r"nnodes[= ](?!1\b)|IFNAME")
    return not (across_nodes or re.search(_PEER_ENDED, hit.message))


@on(
    "no socket interface found",
    "socketStartConnect: Connect to {...60} failed",
    "NCCL WARN {Net : |}Connect to {...60} failed",
    "socketPollConnect: {...100}{No route to host|timed out|unreachable}",
    "Unable to find address for:",
    "Gloo connectFullMesh failed",
    "Failed to initialize any NET plugin",
    "Call to connect {returned|failed}",
    "connect to {...80} {returned|failed :} {Connection refused|No route to host|Connection timed out|Network is unr}",
    "connect returned {...40}, exceeded error retry count",
    "NET/Socket : {no|No usable listening} interface found",
    "Call to {recv from|send to} {...80} failed : {Connection refused|No route to host|Connection timed out}",
    "NCCL WARN {Net|NET/Socket} : {...60}{No route to host|timed out|unreachable}",
)
def wrong_interface(hit: Hit) -> Diagnosis | None:
    if not re.search(r"(?i)nccl|gloo|socket|find address|NET plugin|Call to", hit.message):
        return None
    message = "the ranks cannot connect over the network interface that was chosen"
    return InterconnectFailure.likely(message, _share_the_network(hit.case), _NAME_THE_INTERFACE).ranked(Standing.WEAK)


@on("Call to ibv_{...30} failed", "NET/IB : No device found{...200}Failed to initialize any NET plugin")
def infiniband(hit: Hit) -> Diagnosis:
    if re.search(r"ibv_(?:reg_|create_[cq])", hit.message):
        advice = "let it lock memory: `ulimit -l unlimited` in the job (in Docker, `--ulimit memlock=-1`)"
    else:
        advice = "name the adapter in `NCCL_IB_HCA`, and for RoCE the entry of `show_gids` in `NCCL_IB_GID_INDEX`"
    diagnosis = InterconnectFailure.likely("NCCL cannot use InfiniBand", advice, _WITHOUT_INFINIBAND)
    return diagnosis.ranked(Standing.WEAK)


@on(
    "NET/IB{/GIN|} : Got completion {from peer|with error}",
    "NET/IB : {...40}async fatal event",
    "NET/OFI Request {...40}completed with error",
)
def transfer_failed(hit: Hit) -> Diagnosis:
    """A peer that has died gives the same error as a link that is down."""
    peer = re.search(r"from peer ([\w.:-]{1,80})", hit.message)
    return InterconnectFailure.likely(
        f"a transfer over InfiniBand, RoCE or EFA failed{f' with the peer {peer[1]}' if peer else ''}",
        "unless a process there failed first, have the link checked (`ibstat`), and resubmit without that node",
        "if it fails at every start, check `NCCL_IB_HCA` and `NCCL_IB_GID_INDEX`",
        _WITHOUT_INFINIBAND,
    ).ranked(Standing.WEAK)


@on("Failed to bind NVLink SHARP", "transport/nvls.cc:{n:int} NCCL WARN Cuda failure")
def multicast_failed(hit: Hit) -> Diagnosis | None:
    diagnosis = InterconnectFailure.likely(
        "NCCL cannot set up multicast over the NVSwitches (NVLS)",
        Fix("do without it", "export NCCL_NVLS_ENABLE=0"),
        "have Fabric Manager restarted, after a reset of the GPUs",
    )
    return None if "out of memory" in hit.message else diagnosis.explaining(text="unhandled cuda").ranked(Standing.WEAK)


@on(
    "peer access is not supported between these two devices",
    "peer mapping resources exhausted",
    "doesn't support faster communication broadband via P2P or IB",
    "P2P is disabled between NVLINK connected GPUs{...200}error",
    "failed to open CUDA IPC handle",
    "NCCL_P2P_DISABLE=1{...30}{it works|works fine|fixes it|the hang|runs fine}",
)
def peer_to_peer(hit: Hit) -> Diagnosis:
    message = "the GPUs cannot reach each other's memory"
    return InterconnectFailure.likely(message, "set `NCCL_P2P_DISABLE=1`").ranked(Standing.WEAK)


@on(*NCCL_SYSTEM_ERROR)
def system_error(hit: Hit) -> Diagnosis:
    if re.search(_PEER_ENDED, hit.message):
        return Unrecognized.echo("NCCL lost its connection to a rank that had ended")
    network = InterconnectFailure.in_a_system_call(hit.case)
    return (
        Unrecognized.undecided("a system call under NCCL failed", DEBUG_NCCL, network) if may_be_local(hit) else network
    )


@on(
    "The client socket has {timed out after|failed to connect to any network address}",
    "RendezvousConnectionError",
    "No route to host",
    "connect() timed out",
)
def unreachable_master(hit: Hit) -> Diagnosis | None:
    if not is_distributed(hit):
        return None
    # Where nobody listens, rank 0 may simply have ended. These are the network's own answers.
    if said := hit.case.logged(r"\[c10d\].{0,300}(No route to host|Network is unreachable|Name or service not known)"):
        return InterconnectFailure.likely(
            f"this rank cannot reach the rendezvous address: {said[1].lower()}",
            _REACH_THE_MASTER,
            _share_the_network(hit.case),
        ).ranked(Standing.FALLBACK)
    return Unrecognized.undecided(
        "this rank could not reach the rendezvous address",
        "check that rank 0 is running, and that this node can open `MASTER_ADDR:MASTER_PORT`",
        InterconnectFailure.possibly("the address, the interface or a firewall may be wrong"),
    ).ranked(Standing.FALLBACK)


@on("was not reachable via ssh")
def host_unreachable(hit: Hit) -> Diagnosis:
    advice = "set up SSH without a password to each host; on one node, remove the hostfile"
    return InterconnectFailure.certain("the launcher cannot reach a host of its hostfile", advice)


@on(
    "RuntimeError: Connection timed out",
    "RuntimeError: Network is unreachable",
    "RuntimeError: Name or service not known",
)
def store_unreachable(hit: Hit) -> Diagnosis | None:
    """Older releases pass the system's words on, from a client that could not open its connection."""
    if not hit.within(r"distributed/rendezvous\.py|TCPStore\(", 1):
        return None
    message = "this rank cannot reach the rendezvous address"
    return InterconnectFailure.likely(message, _REACH_THE_MASTER, _share_the_network(hit.case)).ranked(
        Standing.FALLBACK
    )


@on(
    "Connection {closed|reset} by {|remote }peer",
    "Connection closed by",
    "ncclRemoteError",
    "remote process exited or there was a network error",
    "NCCL communicator was aborted",
    "Some NCCL operations have failed or timed out",
    "we are taking the entire process down",
    "{failed to recv|Failed to recv}, got 0 bytes",
    "Broken pipe",
    "Socket Timeout",
    "wait timeout after {n:int}ms, keys",
    "Connection was likely closed",
)
def lost_peer(hit: Hit) -> Diagnosis | None:
    if not hit.case.logged(r"torch|gloo|nccl|c10d|multiprocessing"):
        return None
    if hit.within(r"urllib|requests|http|ssl\.py", 4) or "NCCL INFO" in hit.line.text:
        return None
    return (
        Unrecognized.echo("a connection closed, because the process at its other end had ended", also_at_shutdown=True)
        .advising("give the logs of the other processes: the first to fail holds the cause")
        .or_else(InterconnectFailure.possibly("if no process failed first, the network between them did"))
    )
