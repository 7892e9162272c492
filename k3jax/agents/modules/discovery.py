"""How an agent learns of its MCP servers' tools. With no servers, these do nothing."""

from k3jax.agents.agent import Agent

MOST_FOUND = 5


def eager(agent: Agent) -> None:
    """All are declared at the start, and any that a server adds later as soon as it does."""
    if not (servers := agent.episode.mcp):
        return

    def declare() -> None:
        for tool in servers.tools():
            agent.add_tool(tool)

    declare()
    agent.before_turn.append(declare)


def search(agent: Agent) -> None:
    """None is declared until the model looks for it."""
    if not (servers := agent.episode.mcp):
        return

    def find_tools(keywords: str) -> str:
        """Search for more tools. Those that are found can be called from then on."""
        words, tools = keywords.lower().split(), servers.tools()
        hits = {x.name: sum(w in f"{x.name} {x.description}".lower() for w in words) for x in tools}
        found = sorted((x for x in tools if hits[x.name]), key=lambda x: -hits[x.name])[:MOST_FOUND]
        for tool in found:
            agent.add_tool(tool)
        return f"Found: {', '.join(x.name for x in found) or 'nothing'}."

    agent.add_tool(find_tools)
