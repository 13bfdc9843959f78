"""Committed baselines: which cases they hold, their files, and replaying or updating one."""
