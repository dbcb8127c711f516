"""A real Slurm of one node. It has no authentication, so it lives in a network namespace with only loopback."""

import os
import shlex
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from tests.support import eventually

_CLIENTS = ("sbatch", "squeue", "scontrol", "scancel", "sinfo")
MAX_ARRAY_SIZE = 10
CPUS = 4
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=EnableIPv6
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MaxArraySize={max_array_size}
KillWait=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=200000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL PreemptMode=CANCEL GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
PartitionName=closed Nodes=ALL State=DOWN
"""


def what_is_missing():
    if absent := [name for name in ("slurmctld", "slurmd", "sbatch", "ip", "nsenter") if not shutil.which(name)]:
        return f"Slurm's tests need {', '.join(absent)}: see .ci/run"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "Slurm's tests need root, for a network namespace"
    return None


@contextmanager
def running(folder):
    """Its `environment` makes Slurm's commands reach it."""
    host = socket.gethostname().partition(".")[0]
    config = _CONFIG.format(host=host, folder=folder, cpus=CPUS, max_array_size=MAX_ARRAY_SIZE)
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
    for name in ("state", "spool", "bin"):
        (folder / name).mkdir()
    for number in range(2):
        os.mknod(folder / f"gpu{number}", 0o20666, os.makedev(1, 3))
    environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin:{os.environ['PATH']}"}

    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | environment, **options))
            stack.callback(process.terminate)
            return process

        def ask(*command):
            return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True).stdout.strip()

        def drain():
            ask("scancel", "--user=root")
            eventually(lambda: not ask("squeue", "--noheader"))

        hold = "ip link set lo up && echo up && exec cat"
        namespace = start("unshare", "--net", "sh", "-c", hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert namespace.stdout.readline() == b"up\n"
        inside = ["nsenter", f"--net=/proc/{namespace.pid}/ns/net"]
        for name in _CLIENTS:
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join([*inside, shutil.which(name)])} "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        for daemon in ("slurmctld", "slurmd"):
            log = stack.enter_context((folder / f"{daemon}.log").open("w"))
            start(*inside, daemon, "-D", stdout=log, stderr=log)
        eventually(lambda: ask("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle")
        stack.callback(drain)
        yield SimpleNamespace(environment=environment, ask=ask, drain=drain)
