// A finite state machine with asynchronous entry actions. The current state's name is in <body data-state>.
//
// Each state is an object with these optional members:
//   enter(signal, argument)  Runs on entry, and may return a transition. `signal` aborts when the state is left;
//                            from then on the action's result or error is discarded.
//   on[event](argument)      Handles an event synchronously, and may return a transition.
//   defer                    Names of events to deliver again after the next transition.
//
// A transition is a state name, or [name, argument]. Any other event is discarded, never queued, so an input
// cannot act on something that appears after it.
export class StateMachine {
  #states;
  #onError;
  #name;
  #controller;
  #deferredEvents = new Map();

  // `onError(error)` returns the transition to take when an entry action throws.
  constructor(states, onError) {
    this.#states = states;
    this.#onError = onError;
  }

  send(event, argument) {
    const { on = {}, defer = [] } = this.#states[this.#name];
    if (defer.includes(event)) this.#deferredEvents.set(event, argument);
    const transition = on[event]?.(argument);
    if (transition) this.transitionTo(transition);
  }

  transitionTo(transition) {
    const [name, argument] = Array.isArray(transition) ? transition : [transition];
    this.#controller?.abort();
    this.#controller = new AbortController();
    this.#name = document.body.dataset.state = name;
    this.#runEntryAction(this.#states[name], this.#controller.signal, argument);
    const deferredEvents = this.#deferredEvents;
    this.#deferredEvents = new Map();
    for (const [event, eventArgument] of deferredEvents) this.send(event, eventArgument);
  }

  async #runEntryAction(state, signal, argument) {
    let transition;
    try {
      transition = await state.enter?.(signal, argument);
    } catch (error) {
      if (!signal.aborted) transition = this.#onError(error);
    }
    if (transition && !signal.aborted) this.transitionTo(transition);
  }
}
