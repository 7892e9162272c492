"""How an agent gets at skills: the task's own, and a few that suit any task."""

from k3jax.agents.agent import Agent
from k3jax.agents.skills import Skill
from k3jax.agents.tools import ToolError

GENERAL = (
    Skill(
        "debugging",
        "Find and fix a fault in code.",
        "Reproduce the fault first. Compare what the code does with what its documentation says, "
        "on empty, single and extreme inputs. Mend the cause, never a test, and run it again.",
    ),
    Skill(
        "data-files",
        "Read and write CSV and JSON.",
        "Look at the first lines before you parse. Use Python's csv and json modules, since fields "
        "may hold commas and quotes. Read your output back once it is written.",
    ),
)


def _skills(agent: Agent) -> dict[str, Skill]:
    return {skill.name: skill for skill in (*GENERAL, *agent.episode.task.skills)}


def on_demand(agent: Agent) -> None:
    """The prompt lists them, and a tool loads one."""
    skills = _skills(agent)

    def load_skill(name: str) -> str:
        """Read a skill's instructions."""
        if name not in skills:
            raise ToolError(f"there is no such skill, only {', '.join(skills)}.")
        return skills[name].instructions

    listed = "".join(f"\n- {x.name}: {x.description}" for x in skills.values())
    agent.instructions.append(f"Load a skill when it suits the task:{listed}")
    agent.add_tool(load_skill)


def preloaded(agent: Agent) -> None:
    """The prompt holds them whole."""
    agent.instructions += [f"Skill {x.name}:\n{x.instructions}" for x in _skills(agent).values()]
