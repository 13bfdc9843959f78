"""The pytest side of the gate. bnaudit.pytest_plugin loads it when a gate is used."""
