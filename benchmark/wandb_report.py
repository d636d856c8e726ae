"""The standard panels and the results tables as a wandb report."""

import wandb_workspaces.reports.v2 as wr
from wandb_workspaces.reports.v2.interface import BlockTypes, PanelTypes

from .experiments import title
from .plots import PANELS, Panel
from .published import REFERENCES
from .runs import Run, by_experiment


def runset(name: str, paths: list[str]) -> wr.Runset:
    """`paths` are the runs' ENTITY/PROJECT/ID."""
    entity, project, _ = paths[0].split("/")
    ids = [path.split("/")[2] for path in paths]
    return wr.Runset(entity=entity, project=project, name=name, filters=f"ID in {ids!r}", groupby=["group"])


def line_plot(title: str, x: str, y: str) -> wr.LinePlot:
    return wr.LinePlot(title=title, x=x, y=[y], groupby_aggfunc="mean", groupby_rangefunc="stddev")


def panel_plot(panel: Panel, split: str) -> wr.LinePlot:
    if panel.x_metric:
        x = f"{split}/{panel.x_metric}"
    elif split == "train" and panel.x_label == "episodes":
        x = "train/episode"
    else:
        x = "step"  # our own: wandb's "Step" also counts evaluations and resumes
    return line_plot(f"{panel.title} ({split})", x, f"{split}/{panel.metric}")


def build_report(path: str, runs: list[Run], references: tuple[str, ...], tables: str) -> wr.Report:
    """`runs` are those of the wandb group at `path`. Each experiment is one run set, averaged over its seeds."""
    groups = by_experiment(runs)
    blocks: list[BlockTypes] = [wr.MarkdownBlock(text=tables)]
    for kind in dict.fromkeys(panel.kind for panel in PANELS):
        runsets = []
        for name, group in groups.items():
            if group[0].kind == kind:
                runsets.append(runset(title(name), [run.source for run in group]))
        panels = [panel for panel in PANELS if panel.kind == kind]
        plots: list[PanelTypes] = [panel_plot(panel, split) for panel in panels for split in ("train", "eval")]
        if runsets:
            blocks.append(wr.PanelGrid(runsets=runsets, panels=plots))
    for name in references:  # wandb cannot rename another project's metrics, so these get their own panels
        reference = REFERENCES[name]
        plots = [line_plot(ours, reference.x, theirs) for ours, theirs in reference.names.items()]
        blocks.append(wr.H2(text=f"{name} (published)"))
        blocks.append(wr.PanelGrid(runsets=[runset(name, [reference.path])], panels=plots))
    parts = path.split("/")
    return wr.Report(entity=parts[0], project=parts[1], title=parts[-1], blocks=blocks, width="fluid")
