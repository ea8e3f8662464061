"""Starts the ranks of a job on this machine and watches over them, or fits in with a launcher that has started them.

`accelerate launch` and torchrun pass their settings in the environment. Imports torch only to look for GPUs.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from gspo_trainer.config.schema import Config
from gspo_trainer.config.validation import check_combinations
from gspo_trainer.errors import RankLost, RunError, UserError, explaining_system_errors
from gspo_trainer.runtime.signals import Interrupted, StopRequest, handling_signals, stop_at_once

Job = Callable[[Config], None]

SECONDS_FOR_THE_FIRST_CAUSE = 30  # once a rank has lost contact, how long the one that failed has to say why
SIGNAL_HINTS = {
    signal.SIGKILL: " The system does that when it runs out of memory.",
    signal.SIGABRT: " NCCL does that when it loses contact with another rank, or when one is silent for longer than "
    "distributed.timeout_minutes. Any lines above have the cause.",
}
# What `accelerate launch` can ask for and we would not do, with what to use instead.
NOT_HONOURED = {
    "ACCELERATE_USE_DEEPSPEED": ("DeepSpeed", "distributed.strategy=fsdp"),
    "ACCELERATE_USE_MEGATRON_LM": ("Megatron-LM", "distributed.strategy=fsdp"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("tensor or context parallelism", "distributed.strategy=fsdp"),
    "ACCELERATE_DYNAMO_BACKEND": ("a dynamo backend", "dynamo_backend=no"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient accumulation steps", "optim.micro_batch_tokens"),
    "FSDP_OFFLOAD_PARAMS": ("CPU offload", "more ranks, or lora.rank"),
}


def launch(job: Job, config: Config) -> None:
    """Run `job` on every rank. Raises the first cause of a failure."""
    count = 1 if "WORLD_SIZE" in os.environ else _ranks_to_start(config)
    if count > 1:
        with tempfile.TemporaryDirectory() as scratch:
            _supervise(job, config, count, _local_environment(count, Path(scratch)))
        return
    if config.rollout.lag:  # the update will run on another thread
        from gspo_trainer.runtime.cpu import share_one_heap

        share_one_heap()  # before the job imports `datasets`, which starts a thread
    job(config)


def with_launcher_settings(config: Config) -> Config:
    """The config with what `accelerate launch` was told, which may be refused."""
    asked = {name: value.lower() for name, value in os.environ.items()}
    for name, (what, instead) in NOT_HONOURED.items():
        neutral_number = "1" if name.endswith("STEPS") else "0"
        if asked.get(name, "no") not in ("no", "false", neutral_number):
            raise UserError(f"Accelerate is set to use {what} ({name}), which gspo-train does not. Use {instead}.")
    precision = asked.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision != "no":  # Accelerate says that when nothing is set too
        if precision not in ("bf16", "fp16") or config.model.precision not in ("auto", precision):
            raise UserError(
                f"Accelerate is set to {precision}. Set its mixed_precision to no, and use model.precision."
            )
        config = config.changed({"model.precision": precision})
    if asked.get("ACCELERATE_USE_FSDP") == "true":
        config = _with_sharding(config, asked)
    if "WORLD_SIZE" in asked and config.distributed.processes not in ("auto", int(asked["WORLD_SIZE"])):
        raise UserError(
            f"distributed.processes={config.distributed.processes}, but the launcher started {asked['WORLD_SIZE']}. "
            "Set distributed.processes=auto."
        )
    return config


def _with_sharding(config: Config, asked: dict[str, str]) -> Config:
    if config.distributed.strategy == "ddp":
        raise UserError("Accelerate is set to use FSDP, but distributed.strategy is ddp. Change one of them.")
    # Accelerate's default is FSDP1 with full sharding, which asks for just what FSDP2 does.
    strategy = asked.get("FSDP_SHARDING_STRATEGY", "full_shard")
    resharding = asked.get("FSDP_RESHARD_AFTER_FORWARD", "true")
    is_partial_fsdp1 = asked.get("FSDP_VERSION") == "1" and strategy not in ("full_shard", "1")
    if "hybrid_shard" in (strategy, resharding):
        config = config.changed({"distributed.shard_size": config.distributed.shard_size or "machine"})
    elif is_partial_fsdp1 or resharding not in ("true", "full_shard"):
        raise UserError(
            "gspo-train shards fully, with FSDP2. Set fsdp_version: 2 and fsdp_reshard_after_forward: true."
        )
    checkpointing = config.model.activation_checkpointing or asked.get("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    config = config.changed({"distributed.strategy": "fsdp", "model.activation_checkpointing": checkpointing})
    check_combinations(config)
    return config


def _ranks_to_start(config: Config) -> int:
    wanted = config.distributed.processes
    on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    if wanted == "auto" and "ACCELERATE_MIXED_PRECISION" in os.environ:  # `accelerate launch` chose one process
        if on_cpu:
            print(
                "accelerate launch starts one process on a CPU. For more, set distributed.processes.", file=sys.stderr
            )
        return 1
    from gspo_trainer.runtime.gpus import usable_gpus

    gpus = usable_gpus()
    if wanted == "auto":
        return max(gpus, 1)
    if 0 < gpus < wanted:
        raise UserError(f"distributed.processes={wanted}, but only {gpus} GPUs are visible.")
    return wanted


def _supervise(job: Job, config: Config, count: int, shared: dict[str, str]) -> None:
    context = multiprocessing.get_context("spawn")
    running: dict[Any, tuple[int, Any]] = {}
    stop = StopRequest()

    def pass_on(number: int, frame: Any) -> None:
        stop(number, frame)
        for _, process in running.values():
            process.terminate()

    outcomes: list[BaseException] = []
    try:
        for rank in range(count):
            receiver, sender = context.Pipe(duplex=False)
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(target=_run_rank, args=(job, config, environment, sender))
            process.start()
            sender.close()
            running[receiver] = rank, process
        with handling_signals(pass_on):
            # Once a rank has failed, the others are killed. After an interrupt they are saving, and get time.
            while running and all(isinstance(outcome, Interrupted | RankLost) for outcome in outcomes):
                has_lost_contact = any(isinstance(outcome, RankLost) for outcome in outcomes)
                ended = wait(list(running), timeout=SECONDS_FOR_THE_FIRST_CAUSE if has_lost_contact else None)
                if not ended:  # the ranks that outlast a loss of contact are the ones that the others waited for
                    cause = _first_cause(outcomes, stop.number)
                    if not isinstance(cause, RankLost):
                        raise cause
                    silent = ", ".join(str(rank) for rank, _ in running.values())
                    raise RankLost(f"No answer came from rank {silent}, which had to be killed.\n{cause}")
                for each in ended:
                    if outcome := _outcome(each, *running.pop(each)):
                        outcomes.append(outcome)
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    if outcomes:
        raise _first_cause(outcomes, stop.number)


def _first_cause(outcomes: list[BaseException], signal_number: int) -> BaseException:
    """A rank's own failure comes before an interrupt, and that before the loss of contact that follows either."""
    cause = min(outcomes, key=lambda outcome: (isinstance(outcome, RankLost), isinstance(outcome, Interrupted)))
    if isinstance(cause, Interrupted):
        return Interrupted(signal_number or cause.number, str(cause))
    return cause


def _outcome(receiver: Any, rank: int, process: Any) -> BaseException | None:
    try:
        outcome = receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGTERM:  # before it had a handler
            return RunError("Interrupted while starting.")
        how = f"was killed by {signal.Signals(-process.exitcode).name}" if process.exitcode < 0 else "exited early"
        return RunError(f"Rank {rank} {how}.{SIGNAL_HINTS.get(-process.exitcode, '')}")
    process.join(timeout=10)
    process.kill()
    return outcome


def _local_environment(count: int, scratch: Path) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    if sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {
        "MASTER_ADDR": "127.0.0.1",
        # A file, because torch's TCP store listens on every address.
        "GSPO_RENDEZVOUS": f"file://{scratch / 'ranks'}",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | place


def _run_rank(job: Job, config: Config, environment: dict[str, str], sender: Connection) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all; the supervisor passes it on once
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    outcome: BaseException | None = None
    try:
        with handling_signals(stop_at_once), explaining_system_errors():
            job(config)
    except (RunError, Interrupted) as error:
        outcome = error
    except Exception:
        outcome = RunError(f"Rank {environment['RANK']} failed:\n{traceback.format_exc()}")
    sender.send(outcome)


def _die_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    os.kill(os.getpid(), signal.SIGKILL)
