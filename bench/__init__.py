"""ternd beside its peers. docs/development.md describes the method and the commands."""
