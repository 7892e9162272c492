"""OpenAI's Responses API, which Codex and the Agents SDK speak. It keeps no state here."""
