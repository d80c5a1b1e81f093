"""Starts this machine's ranks, joins them with other machines', and ends them all if one fails."""

from torch.distributed.launcher.api import LaunchConfig, elastic_launch, launch_agent
