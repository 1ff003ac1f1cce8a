"""Two environments on the real OpenEnv server, at /steps and /tools. Run by .venv-openenv's Python, with a port."""

import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Add(Action):
    """Adds to the count."""

    amount: int


class Count(Observation):
    text: str


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, goal=0):
        self.left = goal
        return Count(text=f"Reach {goal}.", metadata={"secret": seed})

    def step(self, action):
        time.sleep(3 * (action.amount == 99))
        self.left -= action.amount
        return Count(text=f"{self.left} to go", reward=1 if self.left == 0 else -0.25, done=self.left <= 0)


class Echo(MCPEnvironment):
    state = State()

    def __init__(self):
        mcp = FastMCP("echo")

        @mcp.tool
        def shout(text: str) -> str:
            """Says it louder."""
            if not text:
                raise ValueError("Say something")
            return text.upper()

        super().__init__(mcp)

    def reset(self, **row):
        return Observation()

    def _step_impl(self, action, **options):
        return Observation()


app = FastAPI()
app.mount("/steps", create_fastapi_app(Counter, Add, Count, max_concurrent_envs=2))
app.mount("/tools", create_fastapi_app(Echo, CallToolAction, CallToolObservation))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
