"""The build, the machine code, the docs and the project's own tools."""
