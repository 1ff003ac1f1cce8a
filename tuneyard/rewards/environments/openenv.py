"""An environment on an OpenEnv server. Each episode is a session, which is one WebSocket."""

import json
from contextlib import ExitStack, suppress
from typing import Any

import httpx
from pydantic import ValidationError
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from tuneyard.common.addresses import AddressPolicy, AddressRefusedError, host_and_port
from tuneyard.common.guarded_http import guarded_client
from tuneyard.common.schema import Json, Message
from tuneyard.rewards.base import Row, storable
from tuneyard.rewards.environments.base import (
    START_SECONDS,
    BusyError,
    Ending,
    Instance,
    Result,
    refusal,
    reset_arguments,
)
from tuneyard.rewards.process import ScoreError, TimedOutError
from tuneyard.rewards.python.reward import usable_score
from tuneyard.spec.environment import Environment

STEP = "step"
"""The one tool of a server that lists none. Its arguments are an action's fields."""
_MOST_BYTES = 2**21
_NOT_OPENENV = "Give the address of an OpenEnv server, which has /ws and /schema under it."


class _Data(Message):
    observation: Json = {}
    reward: float | None = None
    done: bool = False
    code: str = ""
    message: str = ""
    errors: list[Json] = []


class _Response(Message):
    type: str
    data: _Data


class _Tool(Message):
    name: str
    description: str = ""
    input_schema: Json


class _Listing(Message):
    tools: list[_Tool]


class _Schemas(Message):
    action: Json


class OpenEnvInstance(Instance):
    def __init__(self, settings: Environment, policy: AddressPolicy) -> None:
        super().__init__(settings)
        self._url, self._policy = str(httpx.URL((settings.url or "").strip())).rstrip("/"), policy
        self._socket: ClientConnection | None = None
        self._session = ExitStack()
        self._takes_steps, self._reward = True, 0.0

    def describe(self) -> tuple[list[Json], bool]:
        self._open()
        try:
            listed = self._send("step", {"type": "list_tools"})
        finally:
            self.close()
        with suppress(ValidationError):
            tools = _Listing.model_validate(listed.data.observation).tools
            return [_tool(one.name, one.description, one.input_schema) for one in tools], True
        action = self._action_schema()
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        schema = {key: action[key] for key in ("type", "required", "$defs") if key in action} | {"properties": fields}
        return [_tool(STEP, action.get("description") or "Act in the environment.", schema)], True

    def reset(self, row: Row, seed: int) -> str:
        self._open()
        self._takes_steps, self._reward = [tool["function"]["name"] for tool in row["tools"]] == [STEP], 0
        response = self._send("reset", {"seed": seed} | reset_arguments(row))
        if response.type == "error":
            raise ScoreError(f"The server refused to reset: {_why(response.data)}")
        seen = _observed(response.data.observation)
        return storable(f"\n\n{seen}") if seen else ""

    def call(self, name: str, arguments: Json) -> Result:
        if self._takes_steps and name != STEP:
            return Result(self.shown(refusal(f"Tool {name} not found.")))
        action = arguments if self._takes_steps else {"type": "call_tool", "tool_name": name, "arguments": arguments}
        data = (response := self._send("step", action)).data
        if response.type == "error":
            return Result(self.shown(refusal(_why(data))))
        self._reward += data.reward or 0
        return Result(self.shown((_observed if self._takes_steps else _returned)(data.observation)), data.done)

    def finish(self) -> Ending:
        # A session is given back at once, since a server has few.
        self.close()
        return Ending(usable_score(float(self._reward)), json.dumps({"reward": self._reward}))

    def close(self) -> None:
        self._socket = None
        self._session.close()

    def _open(self) -> None:
        self.close()
        host, port = host_and_port(self._url)
        try:
            connected = self._policy.connect(host, port, 10)
            connected.settimeout(None)
            # Given a socket, it follows no redirect and takes no proxy. A busy server answers no ping in time.
            limits: Json = {"open_timeout": START_SECONDS, "close_timeout": 1, "max_size": _MOST_BYTES}
            opening = connect(f"ws{self._url.removeprefix('http')}/ws", sock=connected, ping_interval=None, **limits)
            self._socket = self._session.enter_context(opening)
        except AddressRefusedError as error:
            raise ScoreError(error.message) from None
        except (OSError, WebSocketException) as error:
            raise BusyError(f"{host} cannot be reached ({type(error).__name__}). {_NOT_OPENENV}") from None

    def _send(self, kind: str, data: Json) -> _Response:
        assert self._socket is not None
        seconds = self.settings.seconds
        try:
            # A server that is full says so and closes, before it has read anything.
            with suppress(ConnectionClosed):
                self._socket.send(json.dumps({"type": kind, "data": data}))
            response = _Response.model_validate_json(self._socket.recv(seconds))
        except TimeoutError:
            raise TimedOutError(f"It gave no result in {seconds:g} s.") from None
        except (OSError, WebSocketException):
            raise ScoreError("The server closed the connection.") from None
        except ValidationError:
            raise ScoreError(f"The server's answer cannot be read. {_NOT_OPENENV}") from None
        if response.data.code == "CAPACITY_REACHED":
            self.close()
            raise BusyError("The server has no free session. Raise its max_concurrent_envs.")
        return response

    def _action_schema(self) -> Json:
        content = b""
        try:
            headers = {"Accept-Encoding": "identity"}
            with guarded_client(self._policy).stream("GET", f"{self._url}/schema", headers=headers) as response:
                for chunk in response.iter_raw():
                    if len(content := content + chunk) > _MOST_BYTES:
                        break
            return _Schemas.model_validate_json(content).action
        except (httpx.HTTPError, ValidationError):
            raise ScoreError(f"The server does not describe its actions. {_NOT_OPENENV}") from None


def _tool(name: str, description: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _observed(observation: Json) -> str:
    """Metadata is for the trainer, and may hold the answer."""
    fields = {name: value for name, value in observation.items() if name != "metadata" and value not in (None, "")}
    match list(fields.values()):
        case []:
            return ""
        case [str() as text]:
            return text
    return json.dumps(fields, ensure_ascii=False)


def _returned(observation: Any) -> str:
    match observation:
        case {"error": {"message": cause}}:
            return refusal(str(cause))
        case {"result": {"content": list() as parts}}:
            return "\n".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case {"result": result}:
            return str(result)
    return _observed(observation)


def _why(data: _Data) -> str:
    return "; ".join(f"{error.get('loc')}: {error.get('msg')}" for error in data.errors) or data.message
