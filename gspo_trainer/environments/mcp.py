"""The tools of an MCP server, through the official client. A lost connection is made anew, and a command restarted."""

import asyncio
import os
from functools import partial
from typing import Any

from gspo_trainer.environments.threads import BackgroundLoop, HeldOpen, UserThread
from gspo_trainer.environments.tools import Function, Tool
from gspo_trainer.errors import Outage, Unreachable, UserError, summary
from gspo_trainer.user_code import import_extra

SECONDS_TO_STOP = 10


class McpServer:
    """One connection, which all of a rank's episodes share."""

    def __init__(self, entry: dict[str, Any], loop: BackgroundLoop, seconds: float) -> None:
        import_extra("mcp", "mcp")
        if unset := [name for name in entry.get("env", []) if name not in os.environ]:
            raise UserError(f"tools: the MCP server is to get the variable {unset[0]}, which is not set.")
        self._entry = entry
        self._title = f"The MCP server {entry['mcp']}"
        self._loop = loop
        self._seconds = seconds
        self._connection: HeldOpen | None = None

    def tools(self) -> list[Function]:
        """Connect, and list them."""
        thread = UserThread(self._loop)
        listed = thread.call(self._list, self._seconds)
        thread.stop()
        if error := listed.result().error:
            raise UserError(f"{self._title} does not list its tools: {_reason(error)}")
        schemas = [tool.model_dump(by_alias=True) for tool in listed.result().value]
        return [Tool(schema, partial(self._call, schema["name"])) for schema in schemas]

    def close(self) -> None:
        """Disconnect, which stops a server that was given as a command."""
        if self._connection:
            self._loop.run(asyncio.wait_for(self._connection.close(), SECONDS_TO_STOP)).exception()

    def _connected(self) -> HeldOpen:
        from mcp import Client, StdioServerParameters

        if not self._connection:
            server = self._entry["mcp"]
            if isinstance(server, list):
                variables = {name: os.environ[name] for name in self._entry.get("env", [])}
                server = StdioServerParameters(command=server[0], args=server[1:], env=variables)
            self._connection = HeldOpen(Client(server))
        return self._connection

    async def _list(self) -> list[Any]:
        client = await self._connected().value()
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        return [tool for page in pages for tool in page.tools]

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        """The model reads a tool's own error. Any other fails the episode."""
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS

        connection, client = self._connected(), None
        try:
            client = await connection.value()
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise
            if connection is self._connection:
                self._connection = None
                await connection.close()
            raise (Outage if client else Unreachable)(f"{self._title} failed: {_reason(error)}") from None
        parts = list(map(_part, result.content)) or [str(result.structured_content or "")]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise ValueError(text)
        return text if all(isinstance(part, str) for part in parts) else parts


def _part(content: Any) -> str | dict[str, str]:
    if content.type == "image":
        return {"type": "image", "url": f"data:{content.mime_type};base64,{content.data}"}
    return content.text if content.type == "text" else content.model_dump_json(exclude_none=True)


def _reason(error: BaseException) -> str:
    return _reason(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else summary(error)
