template <class InputType, class OutputType, class WeightType = void>
struct Types {
  using Input = InputType;
  using Output = OutputType;
  using Weight = WeightType;
};

template <class... Entries>
struct TypeList {};

template <class A, class B>
inline constexpr bool kSameType = false;
template <class A>
inline constexpr bool kSameType<A, A> = true;
