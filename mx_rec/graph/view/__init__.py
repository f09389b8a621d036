"""What `mx-rec graph` shows of a dumped graph. See docs/graph-tool.md."""
