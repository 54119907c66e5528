"""The doctor on namespace hosts: healthy ones, and ones with a planted fault of each kind."""

import sys

from testbed.mpi import open_mpi
from testbed.needs import need_programs
from tests.doctor.hosts import DOCTOR, Doctor, causes, island, pairs, rank

PATIENT = ("--timeout", 120)  # For a busy machine, where ranks start far apart. Nobody is missing.


def test_a_healthy_cluster_has_no_error_and_its_report_feeds_the_plan(network, spawn):
    hosts = network(3, mbit=50)
    first, *others = [Doctor(host, rank(number, 3), *PATIENT) for number, host in enumerate(hosts)]
    report = first.report(0)
    assert [other.output(0) for other in others] == ["", ""]
    assert pairs(report) == [(a, b) for a in ("h1", "h2", "h3") for b in ("h1", "h2", "h3") if a != b]
    assert all(0 < link["mbit_per_s"] < 100 and link["rtt_ms"] > 0 for link in report["links"])
    warnings = causes(report, "warning")
    assert {"loopback-advertised", "slow-link"} <= set(warnings) and "unshared-folder" not in warnings
    assert "GLOO_SOCKET_IFNAME=eth0" in warnings["loopback-advertised"]["fix"]
    assert "A trial Gloo all-reduce on 3 ranks worked." in report["passed"]
    assert not list(hosts.folder.glob(".skerry-doctor*"))
    plan = spawn("skerry", "plan", "--params=124M", "--step-time=163ms", "--doctor", first.file).succeed()
    assert "h1 | h2 | h3" in plan and "GLOBAL_ADDR=10.77.0.1" in plan


def test_under_torchrun_a_firewall_and_the_faults_of_one_host_are_all_named(network):
    hosts = network(2)
    hosts[1].close_ports()
    (hosts.folder / "out").mkdir()
    torchrun = ("torchrun", "--nnodes=2", "--master-addr=h1", "--no-python")
    options = ("--folder", "out", *PATIENT)
    faults = "mount -t tmpfs -o size=4m none /dev/shm && mount -t tmpfs none out && ulimit -n 256 -l 64"
    variables = {"NCCL_PROTO": "LL", "NCCL_SOCKET_IFNAME": "ib0", "NCCL_DEBUG": "INFO"}
    first = Doctor(hosts[0], {}, *options, command=(*torchrun, "--node-rank=0", *DOCTOR))
    second = Doctor(
        hosts[1], variables, *options, before=faults, command=(*torchrun, "--node-rank=1", *DOCTOR)
    )
    report = first.report(1)
    errors = causes(report)
    assert set(errors) == {"ports-blocked", "shm-full", "unshared-folder", "version-mismatch", "no-interface"}
    assert all("h2" in found["detail"] for found in errors.values())
    assert errors["ports-blocked"]["detail"].startswith("h1 cannot connect to h2")
    assert "NCCL_PROTO" in errors["version-mismatch"]["detail"]
    assert "file-limit" in causes(report, "warning") and "memlock" in causes(report, "info")
    assert second.output(1) == ""


def test_under_mpirun_there_is_one_report(network):
    need_programs("mpirun.openmpi")
    hosts = network(2)
    report = Doctor(hosts[0], {}, *PATIENT, command=open_mpi(hosts, "-H", "h1,h2", "-np", 2, *DOCTOR)).report(
        0
    )
    assert pairs(report) == [("h1", "h2"), ("h2", "h1")]


def test_a_black_hole_for_large_packets_is_sized(network):
    h1, h2 = network(2)
    h2.firewall('iifname "eth0" meta length > 1400 drop')
    doctors = [Doctor(host, rank(number, 2), *PATIENT) for number, host in enumerate((h1, h2))]
    errors = causes(doctors[0].report(1))
    assert set(errors) == {"mtu-black-hole"}
    assert errors["mtu-black-hole"]["fix"].endswith("ip link set eth0 mtu 1400")


def test_addresses_that_other_hosts_cannot_use(network):
    hosts = h1, h2, h3, h4 = network(4)
    for host, interface, address in ((h2, "docker0", "172.17.0.2/16"), (h3, "six", "fd00::3/64")):
        host.run("ip", "link", "add", interface, "up", "type", "bridge")
        host.run("ip", "link", "add", "near", "up", "master", interface, "type", "veth", "peer", "far")
        host.run("ip", "link", "set", "far", "up")
        host.run("ip", "address", "add", address, "dev", interface)
    chosen = {h1: "eth7", h2: "docker0", h3: "six", h4: "lo"}
    doctors = [
        Doctor(host, rank(n, 4, GLOO_SOCKET_IFNAME=chosen[host]), *PATIENT) for n, host in enumerate(hosts)
    ]
    errors = causes(doctors[0].report(1))
    assert set(errors) == {"no-interface", "private-address", "address-family", "loopback-advertised"}
    assert "172.17.0.2" in errors["private-address"]["detail"]
    assert "IPv6 on h3" in errors["address-family"]["detail"]
    assert errors["loopback-advertised"]["host"] == "h4"


def test_a_rank_that_cannot_meet_the_others_says_why(network):
    h1, h2, h3 = network(3)
    h3.close_ports()
    squat = "import socket, time; s = socket.create_server(('', 29500)); print('ready'); time.sleep(600)"
    h2.start(sys.executable, "-c", squat).expect("ready")
    cases = [
        (h1, rank(1, 2, "head"), "name-lookup", "head"),
        (h1, rank(1, 2, "h3"), "master-unreachable", "timed out"),
        (h1, rank(1, 2, "h2", MASTER_PORT=29501), "master-unreachable", "refused"),
        (h2, rank(0, 2, "h2"), "port-in-use", "29500"),
        (h1, rank(0, 3), "rank-missing", "1-2"),
    ]
    doctors = [Doctor(host, env, "--timeout", 2) for host, env, *_ in cases]
    for doctor, (_, _, cause, word) in zip(doctors, cases, strict=True):
        errors = causes(doctor.report(1))
        assert set(errors) == {cause} and word in errors[cause]["detail"]


def test_ranks_that_do_not_add_up(network):
    h1, h2 = network(2)
    clash = [Doctor(host, rank(0, 2), *PATIENT) for host in (h1, h2)]
    places = ((h1, 0, 2), (h2, 1, 3), (h2, 2, 3))
    unequal = [Doctor(host, rank(n, size, MASTER_PORT=29501), *PATIENT) for host, n, size in places]
    for doctors, cause in ((clash, "rank-clash"), (unequal, "world-size-mismatch")):
        assert set(causes(doctors[0].report(1))) == {cause}
        assert doctors[1].output(1) == ""


def test_both_sides_report_when_the_network_dies_halfway(network):
    h1, h2 = network(2, mbit=20)
    doctors = [
        Doctor(host, rank(n, 2, SKERRY_LOG_LEVEL="DEBUG"), *PATIENT) for n, host in enumerate((h1, h2))
    ]
    doctors[0].process.expect("for the links to be measured")
    h2.unplug()
    report = doctors[0].report(1)
    assert "rank-missing" in causes(report) and "loopback-advertised" in causes(report, "warning")
    assert set(causes(doctors[1].report(1))) == {"master-unreachable"}


def test_bad_variables_are_refused_without_a_traceback(spawn):
    process = spawn(*DOCTOR, env=island(1, 2, SKERRY_TOKEN=None))
    assert process.wait() == 2
    assert "skerry token" in process.output and "Traceback" not in process.output
