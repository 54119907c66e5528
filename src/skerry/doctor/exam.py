"""`skerry doctor`, from top to bottom: meet the island, examine it, visit the other islands, report."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
import torch.distributed as dist

from skerry.cluster.causes import CAUSES, Finding, finding
from skerry.cluster.inheritance import locate
from skerry.cluster.interfaces import is_own, outward_addresses, route_to
from skerry.cluster.islands import read_run
from skerry.cluster.placement import LOOPBACK, Fault, Placement, text
from skerry.doctor.island import IslandExam, Place
from skerry.doctor.report import Report
from skerry.doctor.sites.messages import LONGEST_VISIT
from skerry.doctor.sites.reception import Reception
from skerry.doctor.sites.visit import Visit
from skerry.doctor.watch import Watch
from skerry.errors import LinkError
from skerry.log import log, printable
from skerry.world.assembly import introduce
from skerry.world.master import find_master
from skerry.world.nccl_trial.board import Board
from skerry.world.nccl_trial.decision import wants_trial
from skerry.world.roll_call import linger, roll_call
from skerry.world.store import Meeting, open_store
from skerry.world.waiting import in_background

_PRINTING = 3.0
"""A launcher ends all ranks when one fails, so one with nothing to print gives the others this long."""


class Exam:
    """One process's examination. `show` is called at most once, and only if it speaks for the rest."""

    def __init__(self, timeout: float, folder: Path | None, show: Callable[[Report], None]) -> None:
        self._timeout, self._folder, self._show = timeout, folder, show
        self._report, self._watch = Report(), Watch()
        self._speaks, self._ends_last = True, False
        self._sites: Reception | Visit | None = None
        self._meeting: Meeting | None = None
        self._board: Board | None = None
        self.stuck = False
        """Whether a thread is still in a call that never returned."""

    def run(self) -> int:
        """The exit status."""
        for work in (self._examine_island, self._examine_sites):
            if stalled := self._watch.run(work):
                self._report.findings.append(stalled)
                self._board, self.stuck = None, True
        failed = self._report.has_errors()
        if self._board and self._board.rank != 0:
            failed = self._await_rank_0(self._board)
        elif self._speaks:
            self._show(self._report)
        else:
            for found in self._report.findings:
                log.error(printable(f"{found.detail} (cause: {found.cause})"))
            time.sleep(_PRINTING)
        if self._board and self._meeting:
            with contextlib.suppress(TimeoutError, dist.DistError):
                in_background(lambda: self._part(failed)).result(10)
        return int(failed)

    def _examine_island(self) -> None:
        run, placement = read_run(os.environ), None
        wants_trial(os.environ)
        try:
            placement = locate(os.environ, {})
            self._speaks = placement.rank == 0 or not placement.local_rank
            for warning in placement.warnings:
                log.warning(warning)
            if run and placement.rank == 0:
                self._sites = (Reception if run.index == 0 else Visit)(run, self._timeout)
            place, own = self._meet(placement)
            IslandExam(place, self._report, self._watch).run(own, self._folder)
            self._board = place.board
        except Fault as fault:
            if fault.cause not in CAUSES:
                raise
            self._report.findings.append(_from_fault(str(fault), fault.cause, placement))
        except LinkError as error:
            self._report.findings.append(finding("rank-missing", f"A rank fell silent. {error}"))
        except dist.DistError:
            detail = f"{socket.gethostname()} lost its connection to the master while the doctor ran."
            self._report.findings.append(finding("master-unreachable", detail, _master(placement)))

    def _meet(self, placement: Placement) -> tuple[Place, list[Finding]]:
        """Meets as init() does, but gets past the faults that need not stop the other checks."""
        # Less than the roll call's wait: a rank that cannot connect knows why, and rank 0 does not.
        dialling = self._timeout * 5 / 6
        self._watch.stage("to reach the master", dialling + 15)
        meeting = self._meeting = open_store(find_master(placement, dialling), dialling)
        self._watch.stage("for the roll call", self._timeout + 15, "rank-missing")
        backend = text(os.environ, "SKERRY_BACKEND").lower().replace("oneccl", "ccl") or None
        caller = introduce(placement, meeting, backend=backend)
        try:
            entry = msgspec.structs.replace(caller, problem=None, versions={})
            seat, store = roll_call(meeting, entry, self._timeout)
        except Fault as fault:
            # The leader has the same verdict, unless it is the leader that is missing.
            self._speaks = meeting.leads or (
                self._speaks and str(fault).startswith(("Rank 0 never", "The store"))
            )
            self._speaks |= fault.cause == "port-in-use"
            raise
        self._speaks = seat.local_rank == 0
        alone = next(iter(outward_addresses()), LOOPBACK) if self._sites else LOOPBACK
        target = alone if seat.nodes == 1 else seat.peer if is_own(meeting.host) else None
        board = Board(dist.PrefixStore("doctor", store), seat.rank, seat.size)
        place = Place(board, (meeting.host, meeting.port), seat, caller, route_to(target or meeting.host))
        return place, [_from_fault(*caller.problem, placement)] if caller.problem else []

    def _examine_sites(self) -> None:
        if self._sites:
            self._watch.stage("for the other islands", LONGEST_VISIT + 60)
            self._sites.finish(self._report)

    def _await_rank_0(self, board: Board) -> bool:
        seconds = LONGEST_VISIT + 60 if read_run(os.environ) else 30
        try:
            return in_background(lambda: board.read("failed", bool, seconds)).result(seconds + 5) is not False
        except (TimeoutError, dist.DistError):
            log.error("Rank 0 ended or fell silent before its report.")
            return True

    def _part(self, failed: bool) -> None:
        """Gives every rank the exit status. The store ends with its holder, so that process goes last."""
        board, meeting = self._board, self._meeting
        assert board and meeting
        if board.rank == 0:
            board.post("failed", failed)
        board.store.add("parted", 1)
        if meeting.leads:
            linger(lambda: board.store.add("parted", 0) >= board.size, 5)


def _master(placement: Placement | None) -> dict[str, object]:
    given = {"name": placement.master_addr, "port": placement.master_port} if placement else {}
    return {blank: value for blank, value in given.items() if value}


def _from_fault(message: str, cause: str, placement: Placement | None) -> Finding:
    detail, _, fix = message.partition("\n")
    found = finding(cause, detail.removesuffix(f" (cause: {cause})"), _master(placement))
    # For these the table has a command to paste. For the others, the fault's own fix fits the case better.
    return found if cause in ("name-lookup", "master-unreachable", "port-in-use") else replace(found, fix=fix)
