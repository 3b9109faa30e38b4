import pytest

from cognition_protocols.storage.neo4j.store import GraphStore

# A session as the platform's normaliser writes it, in literal Cypher, independent of our code.
# The delegated agent is a child of the MASCall, parent spans are the framework's, two calls share
# a State, and one call never finished.
PLATFORM_SESSION = """
CREATE (s:Session {id: $id, sessionId: $id, name: 'Session', startTime: 100.0, endTime: 120.0})
CREATE (s)-[:executesSession]->(:MAS {id: 'shop'})
CREATE (s)-[:hasInitialState]->(:State {id: 'q', sessionId: $id, content: 'Why is it slow?'})
CREATE (s)-[:hasFinalState]->(:State {id: 'a', sessionId: $id, content: 'An index is missing.'})
CREATE (s)-[:hasMASCall]->(run:MASCall {id: 'run', sessionId: $id})
CREATE (run)-[:hasAgentCall]->(lead:AgentCall {id: 'z-lead', name: 'Agent call (lead) a1',
  sessionId: $id, spanId: 'a1', parentSpanId: '', startTime: 100.0, endTime: 120.0,
  duration: 20000.0, success: true})-[:executesAgent]->(:Agent {id: 'lead', name: 'lead'})
CREATE (run)-[:hasAgentCall]->(db:AgentCall {id: 'db', name: 'Agent call (db) a2',
  sessionId: $id, spanId: 'a2', parentSpanId: 'a1', startTime: 105.0, endTime: 110.0,
  duration: 5000.0, success: false})-[:executesAgent]->(:Agent {id: 'db-agent', name: 'db'})
CREATE (db)-[:hasInitialState]->(:State {id: 'e', sessionId: $id, content: '(no content recorded)'})
CREATE (model:LLM {id: 'm', name: 'some-model', provider: 'some-provider'})
CREATE (lead)-[:hasLLMCall]->(first:LLMCall {id: 'z-first', name: 'LLM call (some-model) l1',
  sessionId: $id, spanId: 'l1', parentSpanId: 'framework', startTime: 101.0, endTime: 102.0,
  duration: 1000.0, success: false, promptTokenCount: 700, completionTokenCount: 30,
  totalTokenCount: 730, cacheReadTokenCount: 500, finishReason: 'stop'})-[:executesLLM]->(model)
CREATE (first)-[:hasInitialState]->(:State {id: 'p', sessionId: $id, content: $prompt})
CREATE (first)-[:hasFinalState]->(shared:State {id: 'sh', sessionId: $id, content: $arguments})
CREATE (db)-[:hasLLMCall]->(:LLMCall {id: 'second', sessionId: $id, spanId: 'l2',
  parentSpanId: 'a1', startTime: 106.0, endTime: 107.0, promptTokenCount: 0,
  completionTokenCount: 0, totalTokenCount: 0, cacheReadTokenCount: 0})-[:executesLLM]->(model)
CREATE (db)-[:hasToolCall]->(tool:ToolCall {id: 't', name: 'Tool call (activate_skill) t1',
  sessionId: $id, spanId: 't1', parentSpanId: 'framework', startTime: 108.0, success: false})
  -[:executesTool]->(:Tool {id: 'activate', name: 'activate_skill'})
CREATE (tool)-[:hasInitialState]->(shared)
CREATE (lead)-[:hasProcessingCall]->(:ProcessingCall {id: 'filler', sessionId: $id})
CREATE (:ToolCall {id: 'unreachable', sessionId: $id})
"""
PROMPT = (
    '[{"role": "system", "parts": [{"type": "text", "content": '
    '"## Available Skills\\n- **accord-initiator**: a\\n- **concord-initiator**: c"}]}]'
)


@pytest.fixture
async def store(graph):
    graph.clear()
    async with GraphStore(graph.settings) as store:
        yield store


@pytest.fixture
def platform_session(graph, store):
    graph.query(PLATFORM_SESSION, id="s1", prompt=PROMPT, arguments='{"name": "accord-receiver"}')
    return "s1"
