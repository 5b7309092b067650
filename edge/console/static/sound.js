// Alarm and fault sounds. Browsers allow audio only after a user gesture.

import { $ } from "./dom.js";

let audioContext = null;

function playBeeps(frequencyHz, count, durationS) {
  for (let index = 0; audioContext && index < count; index++) {
    const oscillator = new OscillatorNode(audioContext, { type: "square", frequency: frequencyHz });
    oscillator.connect(audioContext.destination);
    oscillator.start(audioContext.currentTime + 2 * index * durationS);
    oscillator.stop(audioContext.currentTime + (2 * index + 1) * durationS);
  }
}

export const playAlarmSound = () => playBeeps(1800, 4, 0.09);
export const playFaultSound = () => playBeeps(300, 1, 0.7);

$("#sound").onclick = ({ target }) => {
  audioContext?.close();
  audioContext = audioContext ? null : new AudioContext();
  target.textContent = audioContext ? "Sound on" : "Sound off";
  target.ariaPressed = Boolean(audioContext);
  playBeeps(1800, 1, 0.1);
};
