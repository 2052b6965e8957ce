"""Finishing an export from its jobs: wait for the compiles, link each part, and download."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from qai_hub import CompileJob, LinkJob

from npu_assets.hub.client import Hub, Job, Model
from npu_assets.hub.journal import Journal
from npu_assets.qnn.graph_names import GraphName


def _parse_graph_name(job: Job) -> GraphName | None:
    """Return the graph that a compile job makes, as its options name it."""
    names = filter(None, map(GraphName.parse, re.split(r"\W+", job.options)))
    return next(names, None) if isinstance(job, CompileJob) else None


def _find_qairt_option(job: Job) -> str:
    found = re.search(r"--qairt_version[= ]+\S+", job.options)
    return found[0] if found else ""


def _identify_export(job: Job) -> object:
    """Return what all the compile jobs of one export have in common."""
    graph, model = _parse_graph_name(job), re.sub(r"_part_?\d+_of_\d+.*", "", job.name)
    return model, job.device.name, _find_qairt_option(job), graph and graph.parts


class SubmittedExport:
    """This gathers an export's jobs, from its journal and from AI Hub's list of recent jobs.

    The list covers the moment between a job's submission and its entry in the journal.
    """

    def __init__(self, hub: Hub, journal: Journal, contexts: Collection[int] = ()) -> None:
        self._hub, self._journal = hub, journal
        self._jobs = [hub.find_job(job_id) for job_id in journal.record.jobs.values()]
        self._compiles = {graph: job for job in self._jobs if (graph := _parse_graph_name(job))}
        self._contexts = {*contexts, *(graph.context for graph in self._compiles)}
        if self._compiles and not self.is_whole:
            export = _identify_export(next(iter(self._compiles.values())))
            for job in self._unjournalled("compile"):
                graph = _parse_graph_name(job)
                is_new = graph and graph.context in self._contexts and graph not in self._compiles
                if graph and is_new and _identify_export(job) == export:
                    journal.note(job.job_id, job.job_id)
                    self._compiles[graph] = job

    def _unjournalled(self, kind: str) -> Iterator[Job]:
        start, record = min(job.date for job in self._jobs), self._journal.record
        for summary in self._hub.list_recent_jobs():
            new = summary.job_id not in (*record.jobs.values(), *record.failed)
            if new and summary.job_type.name.lower() == kind and summary.date >= start:
                yield self._hub.find_job(summary.job_id)

    @property
    def is_whole(self) -> bool:
        """Whether every part has its token graph and its prompt graph, for every context."""
        shapes = {(graph.window, context) for graph in self._compiles for context in self._contexts}
        parts = max((graph.parts for graph in self._compiles), default=0)
        wanted = {GraphName(*shape, part + 1, parts) for part in range(parts) for shape in shapes}
        return len({window > 1 for window, _ in shapes}) == 2 and wanted == set(self._compiles)

    def __str__(self) -> str:
        parts = max((graph.parts for graph in self._compiles), default=0)
        return f"{len(self._compiles)} of {2 * parts * len(self._contexts) or 'the'} compile jobs"

    def _resubmit_if_failed(self, graph: GraphName) -> Job:
        """Return the graph's job, or a new one from its upload if its failure was reported."""
        job, client = self._compiles[graph], self._hub.client
        if job.job_id not in self._journal.record.failed:
            return job
        send = partial(
            client.submit_compile_job,
            job.model,
            job.device,
            input_specs=job.shapes or None,
            options=job.options,
        )
        label = f"compile part {graph.part}, window {graph.window}, context {graph.context}"
        return self._hub.submit(self._journal, label, job.name, lambda name: send(name=name))

    def _link(self, part: int, compiles: Sequence[Job]) -> Job:
        models: list[Model] = [self._hub.find_target_model(job) for job in compiles]

        def links_them(job: Job) -> bool:
            return (
                isinstance(job, LinkJob)
                and job.job_id not in self._journal.record.failed
                and {model.model_id for model in job.models} == {m.model_id for m in models}
            )

        for jobs in (self._jobs, self._unjournalled("link")):
            if job := next(filter(links_them, jobs), None):
                if job.job_id not in self._journal.record.jobs.values():
                    self._journal.note(job.job_id, job.job_id)
                return job
        first = compiles[0]
        send = partial(
            self._hub.client.submit_link_job,
            models,
            first.device,
            options=_find_qairt_option(first),
        )
        label = f"link part {part}"
        return self._hub.submit(self._journal, label, first.name, lambda name: send(name=name))

    def finish(self, folder: Path) -> None:
        """Leave each part's binary in `folder`, named as the exporter would. Some may be there."""
        graphs = sorted(
            self._compiles, key=lambda graph: (graph.part, -graph.window, graph.context)
        )
        done = self._hub.wait([self._resubmit_if_failed(graph) for graph in graphs], self._journal)
        parts = graphs[0].parts
        links = [
            self._link(part, [job for g, job in zip(graphs, done, strict=True) if g.part == part])
            for part in range(1, parts + 1)
        ]
        for part, job in enumerate(self._hub.wait(links, self._journal), 1):
            target = folder / f"part{part}_of_{parts}.bin"
            if not target.exists():
                self._hub.download(job, target)
