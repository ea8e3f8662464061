"""What the kernel lets a sandboxed process do: Landlock for files, seccomp for system calls, and resource limits."""

import ctypes
import errno
import fcntl
import math
import os
import resource
import signal
import socket
import sys
import sysconfig
import termios

import landlock
import pyseccomp
from landlock import FSAccess
from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg

from gspo_trainer.sandbox.guest import limit_memory, lower_limit
from gspo_trainer.sandbox.limits import FILE_BYTES, OPEN_FILES, PAIR_FACTOR, Limits

PR_SET_PDEATHSIG = 1
CLONE_THREAD = 0x10000
SOCKET_TYPE_MASK = 0xF
SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib")
SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom", "/dev/stdin")
# Any other call fails. So there is no way to start a process, send a signal, open a socket or change a file's mode.
FREE_CALLS = """
    read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir
    unlink unlinkat rename renameat umask brk mmap munmap mremap mprotect madvise
    futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer getitimer pause
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait sendto recvfrom getsockname
    getpid getppid gettid getuid geteuid getgid getegid getrlimit getrandom uname sysinfo
""".split()  # noqa: SIM905
FCNTL_COMMANDS = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)
IOCTL_REQUESTS = (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)


class Confinement:
    """Made once, in the process that forks. Raises if this machine lacks a mechanism."""

    def __init__(self) -> None:
        landlock.landlock_abi_version()
        self._filter = _call_filter()
        self._libc = ctypes.CDLL(None)
        # Not the rest of `sys.path`: the user's project is on it, with its data.
        packages = [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]
        interpreter = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), f"{sys.base_prefix}/lib"]
        self._folders = list(filter(os.path.isdir, [*packages, *interpreter, *SYSTEM_LIBRARIES]))

    def enter(self, scratch: str, limits: Limits) -> None:
        """Confine this process for good, with `scratch` as its working folder."""
        self._libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        os.chdir(scratch)
        files = landlock.Ruleset()
        files.allow(*self._folders, rules=FSAccess.READ_FILE | FSAccess.READ_DIR)
        files.allow(*filter(os.path.exists, SYSTEM_FILES), rules=FSAccess.READ_FILE)
        read_and_write = FSAccess.all_file() & ~FSAccess.EXECUTE
        files.allow(os.devnull, rules=read_and_write)
        files.allow(scratch, rules=read_and_write | FSAccess.READ_DIR | FSAccess.MAKE_REG | FSAccess.REMOVE_FILE)
        files.apply()
        limit_memory(limits.memory_mb)
        lower_limit(resource.RLIMIT_CPU, math.ceil(limits.seconds * PAIR_FACTOR) + 1)  # in case the watch fails
        lower_limit(resource.RLIMIT_FSIZE, FILE_BYTES)
        lower_limit(resource.RLIMIT_NOFILE, OPEN_FILES)
        lower_limit(resource.RLIMIT_CORE, 1)  # 1, unlike 0, also stops a dump that would be piped to a crash reporter
        self._filter.load()


def _call_filter() -> pyseccomp.SyscallFilter:
    calls = pyseccomp.SyscallFilter(ERRNO(errno.EPERM))
    for name in FREE_CALLS:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:  # some exist only on x86
            calls.add_rule(ALLOW, name)
    # Before Linux 6.2, Landlock lets O_TRUNC empty a file that may only be read.
    for name, flags in (("open", 1), ("openat", 2)):
        calls.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_TRUNC, 0))
        for mode in (os.O_WRONLY, os.O_RDWR):
            calls.add_rule(ALLOW, name, Arg(flags, MASKED_EQ, os.O_ACCMODE, mode))
    calls.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, CLONE_THREAD, CLONE_THREAD))
    calls.add_rule(ERRNO(errno.ENOSYS), "clone3")  # its flags are out of a filter's sight, and glibc then tries clone
    # asyncio needs a connected pair. One for datagrams could also send to any other address.
    is_stream = Arg(1, MASKED_EQ, SOCKET_TYPE_MASK, socket.SOCK_STREAM)
    calls.add_rule(ALLOW, "socketpair", Arg(0, EQ, socket.AF_UNIX), is_stream)
    for command in FCNTL_COMMANDS:
        calls.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for request in IOCTL_REQUESTS:
        calls.add_rule(ALLOW, "ioctl", Arg(1, EQ, request))
    # It may read its own limits, and set that of its stack, which the memory limit covers.
    calls.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))
    calls.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(1, EQ, resource.RLIMIT_STACK))
    return calls
