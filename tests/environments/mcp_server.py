"""A real MCP server: on its standard streams, or on the port that it is given."""

import os
import sys
from pathlib import Path
from typing import Literal

from mcp.server import MCPServer

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int, base: Literal["ten", "two"] = "ten") -> int:
    """Add two numbers."""
    Path("server.pid").write_text(str(os.getpid()))
    if Path("die").exists():
        Path("die").unlink()
        os._exit(1)
    return a + b


if __name__ == "__main__":
    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
