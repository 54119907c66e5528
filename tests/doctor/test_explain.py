import bz2
import gzip
import io
import json
import lzma
import re
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import zstandard

from skerry import SetupError
from skerry.bootstrap.causes import CAUSES, explain_text, finding
from skerry.bootstrap.causes.marks import MARKS
from skerry.bootstrap.causes.scan import NEEDLES
from skerry.tools.doctor.display import show_finding
from skerry.tools.doctor.logfile import Sieve, scan_log
from testbed import clean_environment, wait_until
from tests.doctor.logs import DEATHS, HEALTHY, SPELLINGS, STORE, STORIES, SYMPTOMS, TRACEBACK, WAITS, WARN

# Short logs written around the errors of public reports. Model-labelled.
CASES, REPORTS = (
    [json.loads(line) for line in Path(__file__).with_name(name).read_text().splitlines()]
    for name in ("logs.jsonl", "reports.jsonl")
)
# One program's own words, a line that healthy logs have too, or a cause that only the report's replies tell.
NOT_NAMED = {
    *("sglang#24011", "uccl#172", "wespeaker#171", "dgl#3545", "DeepSpeed#3408", "vllm#13435"),
    *("ray#11843", "detectron2#384", "pytorch#150916"),
    *("xla#2342", "DFT#26", "LightZero#214"),
    *("ParlAI#3084", "DeepSpeedExamples#575", "ColossalAI-Examples#180"),
    *("awsome-distributed-ai#386", "aws-ofi-nccl#67", "dgx-spark-playbooks#63", "nccl#1710", "nccl#1562b"),
    *("LlamaFactory#128", "pytorch#114357", "pccl#21", "DeepSpeedExamples#845", "pytorch#152780"),
    *("PyTorch-BigGraph#142", "HLLM#30", "ats#242", "awsome-distributed-ai#312", "trl#3487"),
}
LINES = [(cause, line) for cause, lines in SPELLINGS.items() for line in lines]
LOG = f"démarrage\n{SYMPTOMS[0]}\n[rank3]: {WARN} NET/IB : Got completion with error 12\n{SYMPTOMS[-1]}\n"


def read(data):
    return scan_log(io.BufferedReader(io.BytesIO(data))).findings()


def causes(*lines):
    return [found.cause for found in read("\n".join(lines).encode())]


def explain(*arguments, stdin=b""):
    command = [sys.executable, "-m", "skerry", "explain", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, env=clean_environment(), timeout=120)


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["cause"]))
def test_cases(case):
    findings = explain_text(case["log"])
    assert [found.cause for found in findings] == ([case["cause"]] if case["cause"] else [])
    assert all((case["fix_mentions"] or "") in found.fix for found in findings)


@pytest.mark.parametrize("case", REPORTS, ids=lambda case: case["report"])
def test_public_reports(case):
    findings = explain_text(case["log"])
    if case["report"] in NOT_NAMED:
        assert all(found.guess for found in findings)
    else:
        assert [found.cause for found in findings] == ([case["cause"]] if case["cause"] else [])


@pytest.mark.parametrize(("cause", "line"), LINES)
def test_a_spelling_is_known_alone_and_among_symptoms(cause, line):
    assert causes(line) == [cause]
    assert causes(*SYMPTOMS, line, *SYMPTOMS) == [cause]


@pytest.mark.parametrize("text", HEALTHY)
def test_scary_words_in_a_healthy_log_are_no_finding(text):
    assert causes(text) == []


@pytest.mark.parametrize("cause", CAUSES)
def test_skerrys_own_errors_are_known_and_documented(cause):
    assert causes(f"skerry: error: {finding(cause)}") == [cause]
    assert f"`{cause}`" in (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()


def test_what_follows_from_a_cause_is_folded_under_it_whatever_the_order():
    missing, timeout = (
        SPELLINGS["rank-missing"][0],
        f"{STORE} timed out after 60s while trying to connect to (Head, 1).",
    )
    (found,) = explain_text("\n".join((missing, timeout, SPELLINGS["name-lookup"][0])))
    assert (found.cause, found.line, [symptom.line for symptom in found.symptoms]) == (
        "name-lookup",
        3,
        [1, 2],
    )
    assert "getent hosts gpu-07.lab" in found.fix
    (found,) = explain_text(f"{missing}\n{timeout}")
    assert found.cause == "master-unreachable" and "nc -vz Head 1" in found.fix


def test_separate_faults_are_listed_in_the_order_of_the_log():
    assert causes(SPELLINGS["shm-full"][0], SPELLINGS["memlock"][0]) == ["shm-full", "memlock"]


def test_the_scripts_own_exception_is_the_cause_of_a_torchrun_failure():
    (found,) = explain_text(
        "\n".join(("Traceback (most recent call last):", *SYMPTOMS, "[rank2]: KeyError: 'x'"))
    )
    assert (found.cause, found.rank) == ("script-error", 2)
    assert causes("[rank0]: ValueError: x", SYMPTOMS[-1], SPELLINGS["master-unreachable"][3]) == [
        "script-error"
    ]


def test_a_hang_that_may_be_the_networks_is_not_blamed_on_p2p():
    assert causes("NCCL INFO Channel 00 : 1[1] -> 2[0] [send] via NET/IB/0", SPELLINGS["p2p-hang"][1]) == [
        "collective-timeout"
    ]


@pytest.mark.parametrize("story", STORIES)
def test_the_order_of_events_tells_a_cause_from_a_symptom(story):
    cause, *lines = STORIES[story]
    assert causes(*lines) == ([cause] if cause else [])


@pytest.mark.parametrize(("line", "rank", "host"), DEATHS)
@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("SIGKILL", "Killed", "out-of-memory"),
        ("SIGBUS", "Bus error", "shm-full"),
        ("SIGSEGV", "Segmentation fault", "native-crash"),
    ],
)
def test_a_signal_is_read_from_every_launcher(line, rank, host, name, words, cause):
    number = signal.Signals[name].value
    (found,) = read(line.format(number=number, status=128 + number, name=name, words=words).encode())
    assert (found.cause, found.rank, found.host, found.guess) == (cause, rank, host, True)


@pytest.mark.parametrize(
    ("file", "error", "guess"),
    [
        ("/w/train.py", "KeyError: 'x'", False),
        ("/w/train.py", "RuntimeError: mat1 and mat2 shapes cannot be multiplied", False),
        ("/w/train.py", "ValueError: 3 workers answered", True),
        ("<frozen os>", "KeyError: 'CLUSTER_SPEC'", True),
        ("/env/site-packages/ray/_private/worker.py", "KeyError: 'x'", True),
    ],
)
def test_an_exception_that_may_be_the_clusters_is_a_guess(file, error, guess):
    (found,) = explain_text(f'{TRACEBACK}\n  File "{file}", line 9, in main\n    run()\n{error}')
    assert (found.cause, found.guess) == ("script-error", guess)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("RuntimeError: the IBGDA transport did not come up", "rdma-unreachable"),
        ("ray.exceptions.ObjectStoreFullError: Failed to put an object", "out-of-memory"),
        ("ValueError: this plan needs more than 4 GPUs", "launch-refused"),
        ("RuntimeError: These kernels need Ampere or newer", "version-mismatch"),
        ("TimeoutError: no answer to the RPC", "collective-timeout"),
    ],
)
def test_an_unknown_error_is_guessed_at_by_its_topic_and_printed_as_a_guess(error, cause):
    (found,) = explain_text(f"{TRACEBACK}\n{error}\n{SYMPTOMS[-1]}")
    assert (found.cause, found.line, found.guess) == (cause, 2, True)
    assert "A guess" in str(found) and "A guess" in show_finding(found)


@pytest.mark.parametrize(
    "log",
    [
        "TypeError: Trainer() got an unexpected keyword argument 'world_size'",
        "TimeoutError: the download from https://example.org timed out",
        "skerry: error: --nproc is more than the 2 GPUs.",
        "ERROR: failed to start the RDMA monitor\nstep 1 loss 2.5",
    ],
)
def test_a_topic_is_not_read_into_a_bug_a_download_our_own_error_or_one_that_passed(log):
    assert set(causes(log)) <= {"script-error"}


@pytest.mark.parametrize(
    ("platform", "foreign"),
    [("windows", r"`ip |getent|`nc |`ss |iptables|dmesg|export |unset "), ("rocm", r"nvidia-smi|Xid")],
)
def test_a_fix_names_the_commands_of_the_logs_platform(platform, foreign):
    sign = {"windows": r"C:\env\Lib\site-packages\torch\run.py", "rocm": "RCCL version 2.20.5"}[platform]
    fixes = [[explain_text(f"{start}\n{line}")[0].fix for _, line in LINES] for start in ("", sign)]
    assert [any(re.search(foreign, fix) for fix in each) for each in fixes] == [True, False]


def test_no_fix_advises_an_exclusion_which_gloo_would_refuse():
    assert not any(re.search(r"\^\w", finding(cause).fix) for cause in CAUSES)
    assert "^docker,lo" in explain_text("RuntimeError: Unable to find address for: ^docker,lo")[0].detail


def test_a_store_that_goes_after_training_has_finished_is_no_failure():
    gone = "[W423 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer"
    for start, failed in (("Training complete", False), ("step 9", True)):
        assert bool(scan_log(io.BufferedReader(io.BytesIO(f"{start}\n{gone}".encode()))).symptoms()) == failed


def test_lines_that_a_terminal_broke_are_joined_and_lines_of_one_length_are_not():
    line = f"[rank3]: {WARN} NET/IB : {'peer a, ' * 16}Got completion with error 12, opcode 0"
    (found,) = explain_text("\n".join(("start", line[:90], line[90:180], line[180:], SYMPTOMS[-1])))
    assert (found.line, found.text, found.symptoms[0].line) == (2, line, 5)
    assert explain_text(f"{line}\n{line.replace('3', '4')}")[0].text == line


def test_the_rank_that_did_not_time_out_is_named():
    assert "no timeout from rank 2:" in explain_text("\n".join(WAITS))[0].detail
    assert "no timeout from" not in explain_text(WAITS[-1])[0].detail


def test_signs_name_only_marks_and_causes_that_exist():
    signs = [sign for each in (*(row.signs for row in CAUSES.values()), *MARKS.values()) for sign in each]
    assert {name for sign in signs for name in (*sign.needs, *sign.barred_by)} <= set(MARKS)
    assert {name for sign in signs for name in sign.follows} <= {*MARKS, *CAUSES}


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank5]: ",
        " 5: ",
        "[1,5]<stderr>:",
        "[5] ",
        "[default5]:",
        "\x1b[31m[rank5]:\x1b[0m ",
        "1: [rank5]: ",
    ],
)
def test_launchers_prefixes_give_the_rank(prefix):
    assert explain_text(f"{prefix}CUDA error: invalid \x1b[1mdevice\x1b[0m ordinal")[0].rank == 5


SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")
    },
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0").encode(),
    "invalid bytes": lambda text: b"\xff\xfe\x80" + text.encode(),
    "a zero in the first word": lambda text: b"a\0" + text.encode(),
    "a hole left by rotation": lambda text: bytes(3_000_001) + text.encode(),
    "utf-16 appended": lambda text: text[:10].encode() + text[10:].encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip cut short": lambda text: gzip.compress(text.encode())[:-6],
    "two gzips": lambda text: gzip.compress(text[:30].encode()) + gzip.compress(text[30:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstandard.compress(text.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(form):
    (found,) = read(SAVED[form](LOG))
    assert (found.cause, found.line, found.rank, found.host) == ("rdma-unreachable", 3, 3, "n2")
    assert [found] == explain_text(LOG)


@pytest.mark.parametrize("data", [b"\x1f\x8b not gzip at all", b"PK\x03\x04"])
def test_an_unreadable_archive_is_not_called_healthy(data):
    with pytest.raises(SetupError):
        read(data)


@pytest.mark.parametrize("filler", [b"step 1\n", b"\r50%|##"])
def test_a_line_across_two_blocks_is_found_in_constant_memory(filler):
    count = (24 << 20) // len(filler) - 1
    data = gzip.compress(filler * count + b"CUDA error: invalid device ordinal\n", 1)
    tracemalloc.start()
    (found,) = read(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.line == 1 + count * filler.count(b"\n") and peak < 20 << 20


def test_one_ranks_exception_is_found_among_the_echoes_of_thousands():
    echoes = [f"[rank{rank}]: {SYMPTOMS[2]}" for rank in range(4096)]
    echoes[3000] = "[rank3000]: KeyError: 'x'"
    (found,) = read("\n".join(echoes).encode())
    assert (found.cause, found.rank) == ("script-error", 3000)


def test_the_sieve_misses_no_needle_at_any_offset():
    sieve = Sieve(NEEDLES)
    assert all(needle in sieve(b"#" * offset + needle) for needle in NEEDLES for offset in range(8))
    assert len(sieve(b"step 1 loss 2.0\n" * 100)) < 10


def test_the_command_reads_files_and_standard_input(tmp_path):
    (tmp_path / "job.log").write_text(LOG.replace("error 12", "error 12 \x1b]0;title\x07"))
    text = explain(tmp_path / "job.log").stdout.decode()
    assert "line 3, rank 3" in text and text.index("NCCL_NET=Socket") < text.index("ChildFailedError")
    assert "\x1b" not in text and "\x07" not in text
    answer = json.loads(explain("--json", "-", stdin=gzip.compress(LOG.encode())).stdout)
    assert [found["cause"] for found in answer["findings"]] == ["rdma-unreachable"]


def test_symptoms_alone_are_not_a_cause():
    answer = json.loads(explain("-", "--json", stdin="\n".join(SYMPTOMS).encode()).stdout)
    assert answer["findings"] == [] and len(answer["unexplained"]) == len(SYMPTOMS)


def test_with_no_known_cause_the_first_real_error_is_shown_with_its_place():
    log = "\n".join(
        (SYMPTOMS[0], f"{WARN} Failed to open libibverbs.so", f"[rank3]: {WARN} No NET with id 0", *SYMPTOMS)
    )
    answer = json.loads(explain("-", "--json", stdin=log.encode()).stdout)
    assert answer["findings"] == [] and answer["unexplained"][0] == answer["first_error"]
    text = explain("-", stdin=log.encode()).stdout.decode()
    assert text.index("line 3, rank 3, host n2: ") < text.index("unhandled system error")


@pytest.mark.parametrize(
    ("log", "text"),
    [
        (
            "ncclUnhandledCudaError: Call failed.\nLast error:\nCuda failure 1 'invalid argument'",
            "Cuda failure 1",
        ),
        (f"{TRACEBACK}\nRuntimeError: CUDA error: unspecified launch failure", "unspecified launch"),
        (
            "slurmstepd: error: pyxis: no such image\nsrun: error: n1: task 0: Exited with exit code 1",
            "pyxis",
        ),
        ("skerry: error: --nproc is 0.", "--nproc"),
    ],
)
def test_an_unknown_error_is_told_from_the_symptoms_around_it(log, text):
    verdict = scan_log(io.BufferedReader(io.BytesIO(f"{SYMPTOMS[2]}\n{log}".encode())))
    assert verdict.findings() == [] and text in verdict.first_error().text


def test_an_uncaught_exception_is_never_called_healthy():
    log = f"{TRACEBACK}\nRuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly"
    assert b"DataLoader" in explain("-", stdin=log.encode()).stdout


def test_an_empty_log_is_pointed_out():
    assert b"empty" in explain("-").stderr


def test_a_missing_file_is_bad_input(tmp_path):
    done = explain(tmp_path / "none.log")
    assert done.returncode == 2 and b"none.log" in done.stderr and b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "out-of-memory"),
        ("{}['x']", "script-error"),
        ("os.kill(os.getppid(), 1)", "hangup"),
    ],
)
def test_a_real_torchrun_failure_is_explained(tmp_path, fault, cause):
    # A torchrun that is signalled while it starts its ranks leaves them running.
    wait = "while os.getppid() == parent and time.monotonic() < end: time.sleep(0.1)"
    start = "import os, time\nparent, end = os.getppid(), time.monotonic() + 100"
    (tmp_path / "job.py").write_text(f"{start}\nif os.environ['RANK'] == '1': {fault}\n{wait}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", tmp_path / "job.py"]
    log = subprocess.run(command, capture_output=True, env=clean_environment(), timeout=200).stderr
    (found,) = read(log)
    assert found.cause == cause, log
    assert cause == "hangup" or (found.rank == 1 and f"host      : {found.host}\n" in log.decode())


def test_a_real_gloo_failure_between_hosts_is_explained(network):
    script = "import torch.distributed as dist; dist.init_process_group('gloo')"
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}
    ranks = [
        host.start(sys.executable, "-c", script, env={**variables, "RANK": n})
        for n, host in enumerate(network(2))
    ]
    failed = wait_until(lambda: [process for process in ranks if process.status], "a rank to fail")
    assert causes(failed[0].output) == ["loopback-advertised"], failed[0].output
