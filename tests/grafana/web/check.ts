import * as schema from '@grafana/schema';

// A type as JSON holds it: an enum is its value, and Grafana fills in whatever is left out.
type Json<T> = unknown extends T
  ? unknown
  : T extends string
    ? `${T}`
    : T extends Array<infer Item>
      ? Array<Json<Item>>
      : T extends object
        ? { [Key in keyof T]?: Json<T[Key]> }
        : T;

declare function check<T>(value: Json<T>): void;
